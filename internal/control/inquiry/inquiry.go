// Package inquiry lets any user's commands ask a mount about a file, without the control socket. A command reads a virtual
// extended attribute, which the daemon computes and never stores or lists. The kernel then checks that the user may read
// the file. The package has both ends: Answer for the daemon, and the other functions for commands. Its only state is the
// key for tickets, which never changes.
package inquiry

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/policy"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/volume"
)

const (
	settingName = policy.XattrPrefix + "setting"
	// lossName is "1" if any file of the volume lacks writes that were accepted, and else "0".
	lossName = policy.XattrPrefix + "loss"
	// featuresName has the store's format features, as a superblock encodes them.
	featuresName = policy.XattrPrefix + "features"
	// blocksName, basesName and detailsName are followed by the number of the file's first block that is asked about.
	blocksName  = policy.XattrPrefix + "blocks."
	basesName   = policy.XattrPrefix + "bases."
	detailsName = policy.XattrPrefix + "details."
	// maxValueBytes is the max size of an attribute's value in Linux, and maxBlocks is a number of blocks that fits in it,
	// with room for all the bases of one more delta.
	maxValueBytes = 64 << 10
	maxBlocks     = 2048
	maxDetails    = 1024
)

// Choice is the value that a file has for one key of its policy, and where it was chosen.
type Choice struct {
	Value string `json:"value"`
	// From is "here", "inherited", "mount" or, for a key that is no mount option, "default".
	From string `json:"from"`
}

// Answer returns the value of a virtual attribute. If the name is that of an ordinary attribute, ours is false.
func Answer(v *volume.Volume, ino volume.Ino, name string) (value []byte, ours bool, err error) {
	switch name {
	case settingName:
		value, err = answerSetting(v, ino)
		return value, true, err
	case featuresName:
		return private.VolumeOf(v).Features().Encode(), true, nil
	case lossName:
		if v.Loss() != nil {
			return []byte("1"), true, nil
		}
		return []byte("0"), true, nil
	}
	if socket, ours := strings.CutPrefix(name, ticketName); ours {
		return []byte(TicketFor(socket, ino == volume.Root)), true, nil
	}
	if socket, ours := strings.CutPrefix(name, proofName); ours {
		return []byte(ProofFor(socket, uint64(private.Ino(ino).Original()))), true, nil
	}
	if from, ours := numberAfter(name, blocksName); ours {
		value, err = encodeList(v.Blocks(ino, from, maxBlocks))
		return value, true, err
	}
	if from, ours := numberAfter(name, basesName); ours {
		value, err = encodeList(private.VolumeOf(v).Bases(private.Ino(ino), from, maxBlocks))
		return value, true, err
	}
	if from, ours := numberAfter(name, detailsName); ours {
		value, err = encodeList(private.VolumeOf(v).BlockDetails(private.Ino(ino), from, maxDetails))
		return value, true, err
	}
	return nil, false, nil
}

func numberAfter(name, prefix string) (number int64, found bool) {
	digits, found := strings.CutPrefix(name, prefix)
	if !found {
		// The kernel asks for security.capability before each write, and a failed parse would allocate.
		return 0, false
	}
	number, err := strconv.ParseInt(digits, 10, 64)
	return number, err == nil
}

// listItem is what a list describes. Its layout is fixed, since the command and the daemon may be of different releases.
type listItem interface {
	volume.BlockInfo | private.BaseInfo | private.BlockDetail
}

// encodeList encodes one part of a list, after the number of the block at which the next part starts.
func encodeList[T listItem](items []T, next int64, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	return binary.Append(binary.LittleEndian.AppendUint64(nil, uint64(next)), binary.LittleEndian, items)
}

func answerSetting(v *volume.Volume, ino volume.Ino) ([]byte, error) {
	p, err := v.Policy(ino)
	if err != nil {
		return nil, err
	}
	choices := map[string]Choice{}
	add := func(key, value string, chosenBy volume.Ino, ifUnset string) {
		from := "inherited"
		switch chosenBy {
		case ino:
			from = "here"
		case 0:
			from = ifUnset
		}
		choices[key] = Choice{value, from}
	}
	for i, value := range policy.Values(p.Setting) {
		add(policy.Keys[i], value, p.ChosenBy[i], "mount")
	}
	add(policy.Delta, policy.SwitchValue(p.Delta.Auto), p.Delta.ChosenBy, "default")
	add(policy.Dedup, policy.SwitchValue(p.Dedup.Auto), p.Dedup.ChosenBy, "default")
	return json.Marshal(choices)
}

// ask reads an attribute. It tries a small buffer first, because the kernel zeroes as many bytes as it is offered.
func ask(path, name string) (value []byte, err error) {
	for _, size := range [...]int{1 << 10, maxValueBytes} {
		value = make([]byte, size)
		if size, err = unix.Lgetxattr(path, name, value); !errors.Is(err, unix.ERANGE) {
			return value[:max(size, 0)], err
		}
	}
	return nil, err
}

// Setting returns the policy of a file or directory, by key.
func Setting(path string) (choices map[string]Choice, err error) {
	value, err := ask(path, settingName)
	if err == nil {
		err = json.Unmarshal(value, &choices)
	}
	return choices, err
}

// HasLoss reports whether the mount of a directory is known to have lost writes that were accepted.
func HasLoss(directory string) bool {
	value, err := ask(directory, lossName)
	return err == nil && string(value) == "1"
}

// Blocks lists the committed blocks of a regular file.
func Blocks(path string, each func(volume.BlockInfo)) error {
	return askForList(path, blocksName, each)
}

// BlockDetails is like Blocks, and says more about each block.
func BlockDetails(path string, each func(private.BlockDetail)) error {
	return askForList(path, detailsName, each)
}

// Features returns the format features of the store that has a file or directory.
func Features(path string) (features.Set, error) {
	value, err := ask(path, featuresName)
	if err != nil {
		return features.Set{}, err
	}
	set, _, err := features.Decode(value)
	return set, err
}

// Bases lists the blocks that the committed deltas of a regular file depend on. It may list a block more than once.
func Bases(path string, each func(private.BaseInfo)) error { return askForList(path, basesName, each) }

func askForList[T listItem](path, name string, each func(T)) error {
	for from := int64(0); ; {
		value, err := ask(path, name+strconv.FormatInt(from, 10))
		if err != nil {
			return err
		}
		size, err := binary.Decode(value, binary.LittleEndian, &from)
		if err != nil {
			return err
		}
		blocks := make([]T, len(value[size:])/binary.Size(new(T)))
		if _, err := binary.Decode(value[size:], binary.LittleEndian, blocks); err != nil {
			return err
		}
		for _, b := range blocks {
			each(b)
		}
		if from == 0 {
			return nil
		}
	}
}
