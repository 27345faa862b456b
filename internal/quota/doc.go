// Package quota has the types of quotas, and the ledger in memory that enforces them. It imports nothing of the storage layers.
package quota
