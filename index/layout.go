package index

import "go.etcd.io/bbolt"

// layout is how an index file keeps the records in its bbolt bucket. A plain store has a plainLayout, and an encrypted one a
// sealedLayout. Either gives the right answer or ErrDamaged, whatever bytes the bucket holds.
type layout interface {
	// page reads the file as of its last transaction.
	source
	bucketName() []byte
	// create fills the empty bucket of a new file with its first record. Either create or load is called first.
	create(bucket *bbolt.Bucket, trailer change) error
	// load prepares an existing file, whose pages have been checked.
	load() error
	// begin starts a read transaction, which the caller must end. The source reads from it, for one goroutine.
	begin() (*bbolt.Tx, source, error)
	// apply makes changes, which are sorted by key, in a write transaction. The caller catches faults.
	apply(bucket *bbolt.Bucket, changes []change) error
	// exclusively calls work, which writes a transaction or closes the file.
	exclusively(work func() error) error
}

func newLayout(db *bbolt.DB, keys Keys) layout {
	if keys == nil {
		return &plainLayout{db: db}
	}
	return newSealedLayout(db, keys)
}
