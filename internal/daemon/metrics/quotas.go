package metrics

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/quota"
	"github.com/gpufs/gpufs/internal/sys/accounts"
	"github.com/gpufs/gpufs/internal/text/human"
)

// maxQuotasOfKind bounds the number of series, which Prometheus must keep in memory.
const maxQuotasOfKind = 500

// Quotas are the quotas of one scrape.
type Quotas struct {
	api.QuotaList
	// Omitted is the number of those that ChooseQuotas has left out.
	Omitted int
}

// ChooseQuotas returns the quotas that get series. If a kind has too many, those that are nearly used up come first, so that
// alerts see them, and then the largest.
func ChooseQuotas(all []quota.Status) (chosen []quota.Status) {
	urgency := func(s quota.Status) float64 {
		const nearlyUsedUp = 0.8
		share := max(float64(s.Used.Bytes)/float64(max(s.Limit.Bytes, 1)), float64(s.Used.Files)/float64(max(s.Limit.Files, 1)))
		return max(share, nearlyUsedUp)
	}
	sorted := slices.Clone(all)
	slices.SortFunc(sorted, func(a, b quota.Status) int {
		return cmp.Or(cmp.Compare(urgency(b), urgency(a)), cmp.Compare(b.Used.Bytes, a.Used.Bytes), cmp.Compare(a.ID, b.ID))
	})
	var counts [quota.Kinds]int
	for _, s := range sorted {
		counts[s.Kind]++
		if counts[s.Kind] <= maxQuotasOfKind {
			chosen = append(chosen, s)
		}
	}
	return chosen
}

// quotaCollector serves the series of quotas.
type quotaCollector struct {
	list          func() (Quotas, error)
	users, groups nameCache
}

// Describe sends nothing, because the series depend on the store.
func (c *quotaCollector) Describe(chan<- *prometheus.Desc) {}

func (c *quotaCollector) Collect(out chan<- prometheus.Metric) {
	found, err := c.list()
	if err != nil || len(found.Quotas) == 0 {
		return
	}
	ids := map[api.QuotaKind][]uint32{}
	for _, q := range found.Quotas {
		ids[q.Kind] = append(ids[q.Kind], uint32(q.ID))
	}
	names := map[api.QuotaKind]map[uint32]string{
		api.UserQuota: c.users.get(accounts.Users, ids[api.UserQuota]), api.GroupQuota: c.groups.get(accounts.Groups, ids[api.GroupQuota]),
	}
	var p page
	p.gauge("quotas_omitted", "Users, groups and directories that have no series, because there are too many.", int64(found.Omitted))
	for _, q := range found.Quotas {
		p.addQuota(q, cmp.Or(string(q.Path), names[q.Kind][uint32(q.ID)]))
	}
	for _, m := range p {
		out <- m
	}
}

func (p *page) addQuota(q api.Quota, name string) {
	// A label must be UTF-8. Two names can be the same once they are escaped, and the id keeps their series apart.
	id := strconv.FormatUint(q.ID, 10)
	labels := prometheus.Labels{"kind": string(q.Kind), "id": id, "name": cmp.Or(human.Escape(name), id)}
	add := func(name, help string, value *int64) {
		if value != nil {
			p.add(prometheus.GaugeValue, name, help, float64(*value), labels)
		}
	}
	add("quota_used_bytes", "Logical bytes of a user, a group or a directory with a quota.", &q.UsedBytes)
	add("quota_used_files", "Files and directories of a user, a group or a directory with a quota.", &q.UsedFiles)
	add("quota_limit_bytes", "Limit on the logical bytes, if there is one.", q.LimitBytes)
	add("quota_limit_files", "Limit on the files and directories, if there is one.", q.LimitFiles)
}

// nameCache spares most scrapes a lookup of accounts, which may ask a directory server.
type nameCache struct {
	mu sync.Mutex // guards the fields below, and is held during a lookup
	// names has the ids of the last scrape, with "" for those that have no name. It is replaced, and never changed.
	names     map[uint32]string
	refreshed time.Time
}

// get keeps a name that a later lookup fails to find, so that an outage of the directory server does not change any series.
func (c *nameCache) get(database accounts.Database, ids []uint32) map[uint32]string {
	const maxAge, maxWait = 10 * time.Minute, 2 * time.Second
	c.mu.Lock()
	defer c.mu.Unlock()
	isStale := time.Since(c.refreshed) > maxAge
	if isStale {
		c.refreshed = time.Now()
	}
	wanted := slices.DeleteFunc(slices.Clone(ids), func(id uint32) bool {
		_, known := c.names[id]
		return known && !isStale
	})
	ctx, cancel := context.WithTimeout(context.Background(), maxWait)
	defer cancel()
	found, names := database.Names(ctx, wanted), make(map[uint32]string, len(ids))
	for _, id := range ids {
		names[id] = cmp.Or(found[id], c.names[id])
	}
	c.names = names
	return names
}
