package tests

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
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

// makeTestKey writes testKeyFile. In the pass with encrypted stores, every command finds it as a systemd credential, which
// plain stores ignore.
func makeTestKey() error {
	testKeyFile = filepath.Join(scratch, "gpufs.key")
	if allEncrypted {
		if err := os.Setenv("CREDENTIALS_DIRECTORY", scratch); err != nil {
			return err
		}
	}
	return os.WriteFile(testKeyFile, []byte(testKey), 0o644)
}

// withEncryption adds the option encrypt to a command that is about to create the store, in the pass with encrypted stores. A copy
// of an encrypted store is encrypted by default.
func (m *mount) withEncryption(args []string) []string {
	if !allEncrypted || len(args) == 0 || args[0] != "mount" || !slices.Contains(args, m.store) {
		return args
	}
	_, err := os.Stat(m.store + "/superblock")
	if err == nil || strings.HasPrefix(m.store, "s3://"+bucketName+"/") && len(objectsOf(m.t, m.store, "superblock")) > 0 {
		return args
	}
	return slices.Concat(args, []string{"-o", "encrypt"})
}

// encryptedOptions returns the mount options for a store that is encrypted with testKey.
func encryptedOptions() string { return "encrypt,key_file=" + testKeyFile }

// keyFlags returns the flags with which a command opens the store, if the mount has encryptedOptions.
func (m *mount) keyFlags() []string {
	if slices.Contains(m.options, encryptedOptions()) {
		return []string{"--key-file", testKeyFile}
	}
	return nil
}

// needPlain skips a test in the pass with encrypted stores. It is for tests that need the first release, that write or
// look for clear bytes in a store, or that choose their own keys.
func needPlain(t testing.TB) {
	if allEncrypted {
		t.Skip("this runs in the passes with plain stores")
	}
}
