package quota

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// Every create does this. The ids are above 255, since Go puts smaller numbers in an interface without allocating.
func TestAChargeAllocatesNothing(t *testing.T) {
	var ledger Ledger
	owner := Owner{UID: 1000, GID: 1000, Directory: 1000}
	ledger.AccountsOf(owner)
	ledger.Nest(owner.Directory, 2000)
	require.Zero(t, testing.AllocsPerRun(100, func() {
		accounts := ledger.AccountsOf(owner)
		accounts.TryAdd(Amount{Files: 1})
	}))
}
