package index

import (
	"bytes"
	"errors"
	"fmt"

	"go.etcd.io/bbolt"
)

// treeReader reads one version of a sealed file's tree.
type treeReader struct {
	root treeRoot
	// bucket is nil for a reader that has only the cache. Such a reader may fail with errNotCached.
	bucket *bbolt.Bucket
	cipher *nodeCipher
	cache  *nodeCache
}

var errNotCached = errors.New("the node is not in the cache")

func (r *treeReader) node(level int, ref nodeRef) (*node, error) {
	kind := kindAt(level)
	if n := r.cache.get(kind, ref); n != nil {
		return n, nil
	}
	if r.bucket == nil {
		return nil, errNotCached
	}
	boltKey := kind.boltKey(ref.number)
	plain, tag, err := r.cipher.open(boltKey, r.bucket.Get(boltKey))
	if err != nil {
		return nil, err
	}
	if tag != ref.tag {
		return nil, fmt.Errorf("%w: node %x is not the version that its parent names", ErrDamaged, boltKey)
	}
	n, err := decodeNode(kind, ref, plain)
	if err != nil {
		return nil, err
	}
	r.cache.put(kind, n)
	return n, nil
}

// page implements source.
func (r *treeReader) page(from, to key, limit int) (found []change, resume key, err error) {
	err = catchFaults(func() error {
		found, resume, err = r.readPage(from, to, limit)
		return err
	})
	return found, resume, err
}

// readPage is like page, for a caller that catches faults or has no bucket.
func (r *treeReader) readPage(from, to key, limit int) (found []change, resume key, err error) {
	p := treePage{from: from, to: to, limit: limit}
	if err := r.collect(&p, r.root.height, r.root.top); err != nil {
		return nil, to, err
	}
	if p.full {
		return p.found, p.found[len(p.found)-1].key.next(), nil
	}
	return p.found, to, nil
}

// treePage is a page of records that is being gathered.
type treePage struct {
	from, to key
	limit    int
	found    []change
	weight   int
	full     bool
}

// collect adds the records under a node to the page, as far as they are in its range and fit.
func (r *treeReader) collect(p *treePage, level int, ref nodeRef) error {
	n, err := r.node(level, ref)
	if err != nil {
		return err
	}
	wanted := func(i int) bool { return i < len(n.entries) && !p.full && string(n.key(i)) < string(p.to) }
	if level > 0 {
		for i := n.childFor(p.from); wanted(i) && err == nil; i++ {
			err = r.collect(p, level-1, childOf(n.value(i)))
		}
		return err
	}
	for i := n.seek(p.from); wanted(i); i++ {
		// The value is copied, so that a caller who keeps it does not keep the whole node in memory.
		c := change{key(n.key(i)), bytes.Clone(n.value(i))}
		p.found, p.weight = append(p.found, c), p.weight+c.weight()
		p.full = pageIsFull(len(p.found), p.weight, p.limit)
	}
	return nil
}
