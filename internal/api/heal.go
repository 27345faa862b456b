package api

// Healing describes the use of backups for damaged blocks. Its counters start with the daemon.
type Healing struct {
	// From is the option heal_from. Problem says why that backup could not be used the last time. Either may be empty.
	From    Text `json:"from"`
	Problem Text `json:"problem"`
	// FetchedBlocks have come from a backup. HealedBlocks were stored again, and HealedBytes is their uncompressed size.
	FetchedBlocks int64 `json:"fetched_blocks"`
	HealedBlocks  int64 `json:"healed_blocks"`
	HealedBytes   int64 `json:"healed_bytes"`
	// Failures counts the times that a backup could not supply a block.
	Failures int64 `json:"failures"`
}
