package metrics

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/quota"
)

func TestOfTooManyQuotasTheFullestAndTheLargestGetSeries(t *testing.T) {
	var all []quota.Status
	for id := range uint64(10_000) {
		all = append(all, quota.Status{Key: quota.Key{Kind: quota.User, ID: id}, Used: quota.Amount{Bytes: int64(id), Files: 1}, Limit: quota.Unlimited})
	}
	all[3].Limit.Bytes, all[4].Limit.Files, all[5].Limit.Bytes = 3, 0, 1000
	group := quota.Status{Key: quota.Key{Kind: quota.Group}, Limit: quota.Unlimited}
	chosen := ChooseQuotas(append(all, group))
	require.Len(t, chosen, maxQuotasOfKind+1)
	require.Subset(t, chosen, []quota.Status{all[3], all[4], all[len(all)-1], group})
	require.NotContains(t, chosen, all[5])
}
