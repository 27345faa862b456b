package tests

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/hpke"
	"crypto/sha256"
	encoding "encoding/binary"
	"fmt"
	"hash/crc32"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"
	"golang.org/x/crypto/argon2"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// This file decrypts a store as docs/format.md says, with none of gpufs's code. If it must change, so must that page. It reads
// only what its own test writes: an undamaged store, with the codecs 0 and 2 and no filter.

// fields is what remains of some bytes that are being read.
type fields []byte

func (f *fields) take(size int) []byte {
	taken := (*f)[:size:size]
	*f = (*f)[size:]
	return taken
}

func (f *fields) fixed(size int) int {
	return int(encoding.LittleEndian.Uint64(append(f.take(size), make([]byte, 8)...)))
}

func (f *fields) uint() int {
	value, size := encoding.Uvarint(*f)
	f.take(size)
	return int(value)
}

func (f *fields) int() int {
	value, size := encoding.Varint(*f)
	f.take(size)
	return int(value)
}

func (f *fields) text() []byte { return f.take(f.uint()) }

func littleEndian(value, size int) []byte {
	return append(encoding.LittleEndian.AppendUint64(nil, uint64(value)), make([]byte, size)...)[:size]
}

func recordKey(table string, numbers ...int) string {
	for _, number := range numbers {
		digits := bytes.TrimLeft(encoding.BigEndian.AppendUint64(nil, uint64(number)), "\x00")
		table += string(append([]byte{byte(len(digits))}, digits...))
	}
	return table
}

type specReader struct {
	t       *testing.T
	files   storeFiles
	id      []byte
	masters map[int][]byte
	records map[string][]byte
	// mark is that of the last commit.
	commit int
	mark   []byte
}

func (r *specReader) must(data []byte, err error) []byte {
	r.t.Helper()
	require.NoError(r.t, err)
	return data
}

func (r *specReader) decrypt(key, nonce, sealed, additional []byte) fields {
	r.t.Helper()
	block, err := aes.NewCipher(key)
	require.NoError(r.t, err)
	gcm, err := cipher.NewGCM(block)
	require.NoError(r.t, err)
	return r.must(gcm.Open(nil, nonce, sealed, additional))
}

func (r *specReader) derive(generation int, purpose string, salt []byte) []byte {
	require.Contains(r.t, r.masters, generation)
	return r.must(hkdf.Key(sha256.New, r.masters[generation], salt, "gpufs "+purpose+"\x00"+string(r.id), 32))
}

func (r *specReader) decompress(frame []byte) []byte {
	decoder, err := zstd.NewReader(nil)
	require.NoError(r.t, err)
	defer decoder.Close()
	return r.must(decoder.DecodeAll(frame, nil))
}

// unlock opens the first slot of the key file.
func (r *specReader) unlock(userKey string) {
	file := r.files["keys"][:65536]
	require.Equal(r.t, littleEndian(int(crc32.Checksum(file[:65532], castagnoli)), 4), file[65532:])
	require.Equal(r.t, slices.Concat([]byte("gpufskey"), r.id, r.files["superblock"][12:16]), file[:28])
	f := fields(file[36:])
	generation, _, slots, older, _, salt := f.fixed(4), f.fixed(4), f.fixed(2), f.fixed(2), f.fixed(1), f.take(32)
	passes, memory, lanes := f.fixed(4), f.fixed(4), f.fixed(1)
	locking := argon2.IDKey([]byte(userKey), f.take(16), uint32(passes), uint32(memory), uint8(lanes), 32)
	private, err := hpke.MLKEM768X25519().NewPrivateKey(r.decrypt(locking, make([]byte, 12), f.take(48), nil))
	require.NoError(r.t, err)
	info := slices.Concat([]byte("gpufs slot\x00"), r.id, littleEndian(generation, 4))
	r.masters = map[int][]byte{generation: r.must(hpke.Open(private, hpke.HKDFSHA256(), hpke.AES256GCM(), info, f.take(1168)))}

	inClear := file[:81+slots*1241]
	sealed := r.decrypt(r.derive(generation, "key file", salt), make([]byte, 12), file[len(inClear):][:slots*1292+older*36+16], inClear)
	require.Equal(r.t, private.PublicKey().Bytes(), sealed.take(slots * 1292)[76:1292])
	for range older {
		generation := sealed.fixed(4)
		r.masters[generation] = sealed.take(32)
	}
}

// openPart returns the contents of a part of a message, and whether it is the last.
func (r *specReader) openPart(purpose string, header []byte, commit, part int, sealed []byte) (contents fields, isLast bool) {
	h := fields(header)
	key := r.derive(h.fixed(4), purpose, h.take(16))
	contents = r.decrypt(key, littleEndian(part, 12), sealed, slices.Concat(littleEndian(commit, 8), header))
	contents, flags := contents[:len(contents)-1], contents[len(contents)-1]
	if flags&2 != 0 {
		contents = r.decompress(contents)
	}
	return contents, flags&1 != 0
}

func (r *specReader) applyLogFile(purpose string, f fields) {
	var header []byte
	for bytes.HasPrefix(f, []byte("gpfr")) {
		_, length, commit, part, _ := f.take(4), f.fixed(4), f.fixed(8), f.fixed(4), f.take(12)
		body := fields(f.take(length))
		if length == 0 || commit <= r.commit {
			continue
		}
		if part == 0 {
			header = body.take(36)
		}
		changes, isLast := r.openPart(purpose, header, commit, part, body)
		for key := ""; len(changes) > 0; {
			key = key[:changes.uint()]
			key += string(changes.text())
			r.records[key] = changes.text()
		}
		if isLast && purpose == "checkpoint" {
			r.commit, r.mark = commit, header[20:]
		} else if isLast {
			require.Equal(r.t, r.mark, header[20:])
			r.commit, r.mark = commit, header[4:20]
		}
	}
	maps.DeleteFunc(r.records, func(_ string, value []byte) bool { return len(value) == 0 })
}

// record returns a value without its birth.
func (r *specReader) record(key string) fields {
	require.Contains(r.t, r.records, key)
	f := fields(r.records[key])
	f.uint()
	return f
}

func (r *specReader) block(id int) []byte {
	f := r.record(recordKey("b", id/64))
	var generation, segment, offset, codec int
	var salt []byte
	for present, i := f.uint(), 0; ; i++ {
		if present>>i&1 == 0 {
			require.Less(r.t, i, id%64)
			continue
		}
		flags := f.uint()
		if flags&128 != 0 {
			generation, salt = f.uint(), f.take(16)
		}
		if flags&1 != 0 {
			segment, offset = segment+f.int(), f.uint()
		}
		if flags&2 != 0 {
			f.uint()
		}
		if flags&4 != 0 {
			codec, _, _ = f.uint(), f.uint(), f.uint()
		}
		for range flags>>3&1 + flags>>4&1 {
			f.uint()
		}
		stored, storedSum, plainSum := f.uint(), f.fixed(4), f.fixed(4)
		if i < id%64 {
			offset += stored + 16
			continue
		}
		sealed := r.files[fmt.Sprintf("segments/%016x", segment)][offset:][:stored+16]
		data := r.decrypt(r.derive(generation, "payload", salt), littleEndian(offset, 12), sealed, nil)
		require.EqualValues(r.t, storedSum, crc32.Checksum(data, castagnoli))
		if codec == 2 {
			data = r.decompress(data)
		}
		require.EqualValues(r.t, plainSum, crc32.Checksum(data, castagnoli))
		return data
	}
}

// file returns a file in the root that has no holes and at most 256 blocks, with the writes of the intent log.
func (r *specReader) file(name string) (content []byte) {
	entry := r.record(recordKey("n", 1) + name)
	ino := entry.uint()
	for runs, id := r.record(recordKey("m", ino, 0)), 0; len(runs) > 0; {
		_, length := runs.uint(), runs.uint()
		for id += runs.int(); length > 0; id, length = id+1, length-1 {
			content = append(content, r.block(id)...)
		}
	}
	log, follows := r.files[r.files.sameKind("intents")[0]], r.mark
	for at := 0; bytes.HasPrefix(log[at:], littleEndian(r.commit+1, 8)); {
		f := fields(log[at+12:])
		length, _ := f.fixed(4), f.take(12)
		header := f.take(36)
		require.Equal(r.t, follows, header[20:])
		writes, _ := r.openPart("intent", header, r.commit+1, 0, f.take(length-36))
		for len(writes) > 0 {
			written, offset, _, size, _ := writes.fixed(8), writes.fixed(8), writes.fixed(8), writes.fixed(4), writes.fixed(1)
			data := writes.take(size)
			if written == ino {
				copy(content[offset:], data)
			}
		}
		at, follows = (at+28+length+4095)/4096*4096, header[4:20]
	}
	return content
}

func (r *specReader) indexRecords(path string) map[string][]byte {
	db, err := bbolt.Open(path, 0, &bbolt.Options{ReadOnly: true})
	require.NoError(r.t, err)
	defer func() { require.NoError(r.t, db.Close()) }()
	records := map[string][]byte{}
	require.NoError(r.t, db.View(func(tx *bbolt.Tx) error {
		envelope := tx.Bucket([]byte("envelope"))
		header := fields(envelope.Get([]byte("H")))
		fileKey := r.derive(header.fixed(4), "index", header.take(32))
		open := func(key string) fields {
			f := fields(envelope.Get([]byte(key)))
			valueKey, nonce := r.must(hkdf.Key(sha256.New, fileKey, f.take(16), "gpufs index node", 32)), f.take(12)
			return r.decrypt(valueKey, nonce, f, []byte(key))
		}
		var visit func(reference fields, levels int)
		visit = func(reference fields, levels int) {
			key := recordKey([]string{"l", "b"}[min(levels, 1)], reference.uint())
			require.True(r.t, bytes.HasSuffix(envelope.Get([]byte(key)), reference.take(16)))
			node := open(key)
			for range node.uint() {
				key, value := node.text(), node.text()
				if levels > 0 {
					visit(value, levels-1)
				} else {
					records[string(key)] = value
				}
			}
		}
		root := open("R")
		top := root
		_, _ = root.uint(), root.take(16)
		visit(top, root.uint())
		return nil
	}))
	return records
}

func readBySpec(t *testing.T, store string) *specReader {
	r := &specReader{t: t, files: filesOfStore(t, store), records: map[string][]byte{}}
	r.id = r.files["superblock"][24:40]
	r.unlock(testKey)
	r.applyLogFile("checkpoint", r.files[slices.Max(r.files.sameKind("checkpoints"))])
	for _, name := range r.files.sameKind("journal") {
		r.applyLogFile("commit", r.files[name])
	}
	return r
}

func TestFormatPageIsEnoughToDecryptAStore(t *testing.T) {
	needFolder(t)
	m := unmounted(t, encryptedOptions(), "codec=zstd,filter=none,block_size=4K,engine=cpu").start()
	want := map[string][]byte{"text": sample.Text.Make(1, 300_000), "random": sample.Random.Make(2, 20_000)}
	m.write("text", want["text"])
	for n := range 60 {
		// These give the index several leaves.
		m.write(fmt.Sprint(n, strings.Repeat("x", 200)), nil)
	}
	m.run("compact", m.point).ok(t)
	m.write("random", want["random"])
	m.unmount()
	r := readBySpec(t, m.store)
	indexed := r.indexRecords(m.store + "/index.db")
	require.True(t, bytes.HasPrefix(indexed["\xff"], r.id))
	delete(indexed, "\xff")
	require.Equal(t, r.records, indexed)

	m.mount()
	pid, synced := m.daemonPID(), m.open("text", os.O_RDWR|syscall.O_DSYNC)
	for n := range 10 {
		data := sample.Text.Make(uint64(10+n), 500)
		_, err := synced.WriteAt(data, int64(n*9000))
		require.NoError(t, err)
		copy(want["text"][n*9000:], data)
	}
	m.signal(pid, syscall.SIGKILL)
	_ = synced.Close() // The mount is dead.
	r = readBySpec(t, m.store)
	for name, data := range want {
		require.True(t, bytes.Equal(data, r.file(name)), name)
	}
	m.mount()
}
