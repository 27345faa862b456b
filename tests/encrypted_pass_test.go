package tests

import (
	"os"
	"path/filepath"
	"testing"
)

// testKey starts with the words that give a slot the lowest cost of Argon2id.
const testKey = "insecure-test-key-Jq4xWv8TzR2mKd7HbN5c"

var (
	// allEncrypted is true if the tests' stores are encrypted unless a test says otherwise.
	allEncrypted = os.Getenv("GPUFS_STORE") == "encrypted"
	// testKeyFile has testKey.
	testKeyFile string
)

func makeTestKey() error {
	testKeyFile = filepath.Join(scratch, "key")
	return os.WriteFile(testKeyFile, []byte(testKey), 0o644)
}

// encryptedOptions returns the mount options for a store that is encrypted with testKey.
func encryptedOptions() string { return "encrypt,key_file=" + testKeyFile }

// needPlain skips a test in the pass with encrypted stores. It is for tests that need the first release or a fixture, that look
// for clear bytes in a store, or that choose their own keys.
func needPlain(t testing.TB) {
	if allEncrypted {
		t.Skip("this runs in the passes with plain stores")
	}
}
