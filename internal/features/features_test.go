package features

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestReleasedFeaturesKeepTheirBytes(t *testing.T) {
	require.Equal(t, "\x00", string(Set{}.Encode()))
	require.Equal(t, "\x01\x00\x01\x0afile-flags", string(Of(FileFlags).Encode()))

	// Decode refuses a bad name, and a bit that two features share.
	all, _, err := Decode(Implemented().Encode())
	require.NoError(t, err)
	require.Len(t, all.List(), len(known))
}

func TestNamesAreTakenAsPeopleTypeThem(t *testing.T) {
	for _, typed := range []string{"file-flags", " File-Flags ", "FILE_FLAGS", "file flags", "file-flags,", "file-flags, file-flags"} {
		set, err := Parse(typed)
		require.NoError(t, err, typed)
		require.Equal(t, Of(FileFlags), set, typed)
	}
	set, err := Parse("All")
	require.NoError(t, err)
	require.Equal(t, All(), set)

	for typed, message := range map[string]string{
		"fileflags": `there is no feature "fileflags"; did you mean file-flags?`,
		"all,\x1bx": `there is no feature "\x1bx"; use one of file-flags`,
		", ,":       "no feature is named",
	} {
		_, err := Parse(typed)
		require.ErrorContains(t, err, message)
	}
}

func TestUnknownFeaturesAreNamed(t *testing.T) {
	require.NoError(t, All().CheckKnown())

	readable := All().Union(Of(Feature{40, ReadCompatible, "colours"}))
	require.NoError(t, readable.CheckReadable())
	require.ErrorIs(t, readable.CheckKnown(), ErrUnknown)
	require.ErrorContains(t, readable.CheckKnown(), "the feature colours,")

	for message, set := range map[string]Set{
		"the feature holograms,":   readable.Union(Of(Feature{41, Incompatible, "holograms"})),
		"the feature new-class,":   Of(Feature{41, 9, "new-class"}),
		"the feature same-bit,":    Of(Feature{FileFlags.Bit, Incompatible, "same-bit"}),
		"the features number 5, x": Of(Feature{6, Incompatible, "x"}).WithBits(1<<5 | 1<<6),
	} {
		require.ErrorIs(t, set.CheckReadable(), ErrUnknown)
		require.ErrorContains(t, set.CheckReadable(), message)
		require.Equal(t, set.CheckReadable(), set.CheckKnown())
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(All().Union(Of(Feature{63, Incompatible, "last"})).Encode())
	f.Fuzz(func(t *testing.T, raw []byte) {
		set, rest, err := Decode(raw)
		if err == nil {
			require.Equal(t, raw, append(set.Encode(), rest...))
			require.Regexp(t, `^[a-z0-9,-]*$`, set.String())
		}
	})
}

func FuzzParse(f *testing.F) {
	f.Add("File flags, all")
	f.Fuzz(func(t *testing.T, typed string) {
		set, err := Parse(typed)
		require.Equal(t, err != nil, set.Empty())
		require.NoError(t, set.CheckKnown())
	})
}
