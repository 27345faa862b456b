// Package quota has the types of quotas, and the ledger in memory that enforces them. It imports nothing of the storage layers.
//
// Every inode is charged to its user, to its group, and to the innermost directory above it that has a quota. Such a directory is
// itself charged to the next one out, so those accounts form a tree, and a charge goes to every account on its way to the top.
//
// # Locks
//
// Each account has a mutex, so programs of different users and groups share none. A charge locks the user's, then the group's, and
// then those of the directories from the inside out. Ledger.mu comes before them all, and a charge does not take it.
package quota
