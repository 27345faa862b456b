package index

import (
	"errors"
	"fmt"
	"sync/atomic"

	"go.etcd.io/bbolt"
)

// An encrypted store must show neither its keys, which have names in them, nor its values. But listings need the keys in order.
// So the records lie in a B+tree of their own, whose nodes are encrypted whole and stored in bbolt under their numbers.
// bbolt still provides the transactions, the views and the reuse of space.
//
// A branch holds each child's number and authentication tag, and the root record holds those of the top node. The root therefore
// determines every byte of the tree: an old version of a node, or a node of another file, is noticed like any other damage. The root
// is read from the file only once, so that an old copy of the whole file cannot be slipped under a running process either.

// sealedLayout is the layout of an encrypted store's file.
type sealedLayout struct {
	db     *bbolt.DB
	keys   Keys
	cipher *nodeCipher // set by create or load
	cache  *nodeCache
	// committed is the tree that the last successful write left.
	committed atomic.Pointer[treeVersion]
}

// treeVersion is the tree as of one bbolt transaction. Only next ever changes.
type treeVersion struct {
	treeRoot
	transaction int
	// next is set before the next transaction commits. So a reader that takes a version, and then starts a transaction, finds
	// the tree of that transaction by following next.
	next atomic.Pointer[treeVersion]
}

// The name has eight bytes for the same reason as plainBucket.
var sealedBucket = []byte("envelope")

// The bbolt keys of the two records that are not nodes. Both lie beside the branches, which most transactions rewrite anyway.
var headerKey, rootKey = []byte("H"), []byte("R")

func newSealedLayout(db *bbolt.DB, keys Keys) *sealedLayout {
	return &sealedLayout{db: db, keys: keys, cache: newNodeCache(sharedCacheNodes)}
}

func (*sealedLayout) bucketName() []byte { return sealedBucket }

func (l *sealedLayout) create(bucket *bbolt.Bucket, trailer change) (err error) {
	header := newSealedHeader(l.keys)
	l.cipher, err = newNodeCipher(l.keys, header)
	if err != nil {
		return err
	}
	if err := bucket.Put(headerKey, header); err != nil {
		return err
	}
	w := treeWriter{treeReader: l.reader(bucket, treeRoot{}, l.cache)}
	if err := w.finish(run{entries: []change{trailer}}); err != nil {
		return err
	}
	l.committed.Store(&treeVersion{treeRoot: w.root, transaction: bucket.Tx().ID()})
	return nil
}

func (l *sealedLayout) load() error {
	return l.db.View(func(tx *bbolt.Tx) error {
		return catchFaults(func() (err error) {
			bucket := tx.Bucket(sealedBucket)
			l.cipher, err = newNodeCipher(l.keys, bucket.Get(headerKey))
			if err != nil {
				return err
			}
			plain, _, err := l.cipher.open(rootKey, bucket.Get(rootKey))
			if err != nil {
				return err
			}
			root, err := decodeTreeRoot(plain)
			l.committed.Store(&treeVersion{treeRoot: root, transaction: tx.ID()})
			return err
		})
	})
}

func (l *sealedLayout) reader(bucket *bbolt.Bucket, root treeRoot, cache *nodeCache) treeReader {
	return treeReader{root: root, bucket: bucket, cipher: l.cipher, cache: cache}
}

// of returns the version that a transaction has. That transaction must have begun after the caller took v.
func (v *treeVersion) of(transaction int) (*treeVersion, error) {
	for ; v != nil; v = v.next.Load() {
		if v.transaction == transaction {
			return v, nil
		}
	}
	return nil, fmt.Errorf("%w: its file was changed while it was open", ErrDamaged)
}

// page needs no transaction and no lock if the cache has all the nodes on its way.
func (l *sealedLayout) page(from, to key, limit int) (found []change, resume key, err error) {
	cached := l.reader(nil, l.committed.Load().treeRoot, l.cache)
	found, resume, err = cached.readPage(from, to, limit)
	if !errors.Is(err, errNotCached) {
		return found, resume, err
	}
	tx, r, err := l.beginWith(l.cache)
	if err != nil {
		return nil, to, err
	}
	defer func() { _ = tx.Rollback() }() // fails only for a transaction that has ended
	return r.page(from, to, limit)
}

// begin gives the transaction a small cache of its own. So a checkpoint does not evict the nodes that programs use, and a
// check reads what is on the disk.
func (l *sealedLayout) begin() (*bbolt.Tx, source, error) {
	tx, r, err := l.beginWith(newNodeCache(viewCacheNodes))
	return tx, &r, err
}

func (l *sealedLayout) beginWith(cache *nodeCache) (tx *bbolt.Tx, r treeReader, err error) {
	earlier := l.committed.Load()
	tx, err = l.db.Begin(false)
	if err != nil {
		return nil, r, err
	}
	err = catchFaults(func() error {
		version, err := earlier.of(tx.ID())
		if err != nil {
			return err
		}
		bucket := tx.Bucket(sealedBucket)
		if bucket == nil {
			return errNoBucket
		}
		r = l.reader(bucket, version.treeRoot, cache)
		return nil
	})
	if err != nil {
		return nil, r, errors.Join(err, tx.Rollback())
	}
	return tx, r, nil
}

func (*sealedLayout) exclusively(work func() error) error { return work() }

func (l *sealedLayout) apply(bucket *bbolt.Bucket, changes []change) error {
	tx := bucket.Tx()
	// This is not the committed version if the last commit took effect, and then failed to flush.
	base, err := l.committed.Load().of(tx.ID() - 1)
	if err != nil {
		return err
	}
	// New nodes have the highest numbers, so nothing is ever inserted into a full page.
	bucket.FillPercent = 1
	w := treeWriter{treeReader: l.reader(bucket, base.treeRoot, l.cache)}
	if err := w.apply(changes); err != nil {
		return err
	}
	next := &treeVersion{treeRoot: w.root, transaction: tx.ID()}
	base.next.Store(next)
	tx.OnCommit(func() { l.committed.Store(next) })
	return nil
}
