package keysource

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func fileWith(t *testing.T, name, content string) string {
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func read(t *testing.T, s Source) string {
	secret, err := s.Read("store")
	require.NoError(t, err)
	return string(secret)
}

func TestLineEndsDoNotChangeAKey(t *testing.T) {
	for key, spellings := range map[string][]string{
		" pass word ": {" pass word ", " pass word \n", " pass word \r\n", " pass word \n\n", "\ufeff pass word \r\n"}, //nolint:gocritic // Spaces count.
		"two\nlines":  {"two\nlines", "two\r\nlines\r\n"},
		"\x00\xff":    {"\x00\xff", "\x00\xff\n"},
	} {
		for _, spelling := range spellings {
			path := fileWith(t, "key", spelling)
			require.Equal(t, key, read(t, Source{File: path}))
			require.Equal(t, key, read(t, Source{Command: "cat " + path}))
		}
	}
}

func TestANamedKeyComesBeforeTheCredential(t *testing.T) {
	t.Setenv("CREDENTIALS_DIRECTORY", filepath.Dir(fileWith(t, Credential, "credential\n")))
	require.Equal(t, "credential", read(t, Source{}))
	require.Equal(t, "named", read(t, Source{Command: "echo named"}))
	require.False(t, Source{}.ExpectsEncryption())
}

func TestARememberedKeyIsReadOnce(t *testing.T) {
	path := fileWith(t, "key", "once")
	source := Source{File: path}.Remembering()
	another := source.Remembering()
	require.Equal(t, "once", read(t, source))
	require.NoError(t, os.Remove(path))
	require.Equal(t, "once", read(t, another))
}

func TestErrorsNameTheCauseButNoSecret(t *testing.T) {
	t.Setenv("CREDENTIALS_DIRECTORY", t.TempDir())
	for source, want := range map[Source]string{
		{Hint: "key_file="}:                "no key is given; name one with key_file=",
		{File: fileWith(t, "key", "\r\n")}: "empty",
		{File: t.TempDir() + "/missing"}:   "no such file",
		{File: t.TempDir()}:                "is a directory",
		{File: "/dev/zero"}:                "longer than",
		{Command: "yes hunter2"}:           "longer than",
		{Command: "echo hunter2; exit 3"}:  "exit status 3",
		{Command: "true hunter2"}:          "empty",
	} {
		secret, err := source.Read("store")
		require.Nil(t, secret)
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "hunter2")
		require.NotErrorIs(t, err, fs.ErrNotExist)
	}
}

func FuzzAFinalLineEndChangesNoKey(f *testing.F) {
	f.Add([]byte("key\r"))
	f.Fuzz(func(t *testing.T, raw []byte) {
		if len(raw) > maxBytes-2 {
			return
		}
		want, _ := normalize(slices.Clone(raw), nil)
		for _, end := range []string{"\n", "\r\n"} {
			got, _ := normalize(slices.Concat(raw, []byte(end)), nil)
			require.Equal(t, want, got)
		}
	})
}
