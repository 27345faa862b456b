package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/keysource"
)

const keyFileFlag = "key-file"

// keyValue is the value of a flag that names a key file.
type keyValue struct{ keysource.Source }

func (k *keyValue) String() string { return k.File }
func (k *keyValue) Type() string   { return "file" }

// Set refuses an empty name, as an unset variable in a script gives. Ignoring that could leave a copy unencrypted.
func (k *keyValue) Set(path string) error {
	if path == "" {
		return errors.New("name a file that has the key")
	}
	k.File = path
	return nil
}

// keyFlag adds a flag that names a key file. Without the flag, the source falls back on the systemd credential and on a prompt.
func keyFlag(command *cobra.Command, name string) *keysource.Source {
	whose := map[string]string{
		keyFileFlag: "the key of an encrypted store", "to-key-file": "the key of DST", "from-key-file": "the key of the backup",
		"new-key-file": "the new key",
	}
	value := &keyValue{keysource.Source{Prompt: true, Hint: "--" + name + " FILE"}}
	command.Flags().Var(value, name, "read "+whose[name]+" from this `file`")
	return &value.Source
}

// takesKey adds --key-file to a command that may open a store.
func takesKey(command *cobra.Command) *cobra.Command {
	keyFlag(command, keyFileFlag)
	return command
}

// keyOf returns the value of --key-file, which is empty if the command has no such flag.
func keyOf(command *cobra.Command) keysource.Source {
	if flag := command.Flags().Lookup(keyFileFlag); flag != nil {
		return flag.Value.(*keyValue).Source
	}
	return keysource.Source{}
}

// findTarget is target.Find with the command's key.
func findTarget(command *cobra.Command, name string) (target.Target, error) {
	t, err := target.Find(name)
	t.Key = keyOf(command)
	return t, err
}
