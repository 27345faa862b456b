package volume

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/policy"
)

// Policy is how a file's new blocks are compressed. Each part comes from the nearest extended attribute on the way
// from the file up to the root, or else from the volume's options.
type Policy struct {
	Setting codec.Setting
	// ChosenBy has the inode that chose the codec, the level and the filter, or zero.
	ChosenBy [len(policy.Keys)]Ino
}

// knownPolicy holds until any choice changes, or any file moves.
type knownPolicy struct {
	Policy
	version uint64
}

// Policy returns that of a file or directory.
func (v *Volume) Policy(ino Ino) (Policy, error) {
	known := &knownPolicy{Policy{Setting: v.options.Setting}, v.policyVersion.Load()}
	var path []*node
	defer func() {
		for _, n := range path {
			v.nodes.unpin(n)
		}
	}()
	// Renames meanwhile can lead round in a circle.
	for ino != SnapshotsDirectory && !slices.ContainsFunc(path, func(n *node) bool { return n.ino == ino }) {
		n, err := v.nodes.pin(ino)
		if root := ino.sibling(Root); errors.Is(err, errStale) && len(path) > 0 && ino != root {
			// A file with other links can outlive the directory of its latest.
			ino = root
			continue
		} else if err != nil {
			return known.Policy, err
		}
		if cached := n.policy.Load(); cached != nil && cached.version == known.version {
			known = cached
			v.nodes.unpin(n)
			break
		}
		path, ino = append(path, n), n.parent(n.current())
	}

	for _, n := range slices.Backward(path) {
		inode := n.current()
		for i, key := range policy.Keys {
			value, found, err := n.xattr(&inode, policy.XattrPrefix+key)
			if err != nil {
				return known.Policy, err
			} else if !found {
				continue
			}
			own := *known
			if err := policy.Apply(&own.Setting, key, string(value)); err != nil {
				return known.Policy, fmt.Errorf("%w: inode %d: %w", index.ErrDamaged, n.ino, err)
			}
			own.ChosenBy[i], known = n.ino, &own
		}
		n.policy.Store(known)
	}
	return known.Policy, nil
}

// settingOf never fails, since any setting is better than losing the block.
func (v *Volume) settingOf(ino Ino) codec.Setting {
	p, err := v.Policy(ino)
	v.report("finding a file's codec", err)
	return p.Setting
}

// changeXattr runs a change to an extended attribute. A choice does not reach back to what was written before it.
func (v *Volume) changeXattr(ino Ino, name string, claim int64, apply func(*epoch, *node) error) error {
	if strings.HasPrefix(name, policy.XattrPrefix) {
		// A volume that has failed refuses the change below.
		_ = v.Sync()
		defer v.policyVersion.Add(1)
	}
	return v.changeNode(ino, claim, apply)
}

// checkChoice returns the value of an extended attribute as it is to be stored.
func checkChoice(name string, value []byte) ([]byte, error) {
	key, isChoice := strings.CutPrefix(name, policy.XattrPrefix)
	if !isChoice {
		return value, nil
	}
	setting := codec.Default()
	if policy.Apply(&setting, key, string(value)) != nil {
		return nil, errInvalid
	}
	return []byte(policy.Values(setting)[slices.Index(policy.Keys[:], key)]), nil
}
