package daemon

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/mountopt"
	"github.com/gpufs/gpufs/internal/daemon/storeopen"
	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/store"
)

// The secret of an encrypted store is read once, by the command that the user has typed, since only that has the user's terminal,
// directory and descriptors. It reaches the first daemon in a file in memory, and never in arguments or in the environment.

// secretVariable says that Spawn has passed that file as the supervisor's descriptor secretDescriptor.
const (
	secretVariable   = "GPUFS_HAS_SECRET"
	secretDescriptor = 4
)

// confidential is the content of the file.
type confidential struct {
	Secret []byte `json:"secret"`
	// Command is the option key_command=, which may have a token in it, and so stays out of the supervisor's arguments too.
	Command api.Text `json:"command"`
}

// key returns the source of the mount's key.
func (c *Config) key() keysource.Source {
	key := c.Options.Key
	key.Hint = "-o key_file=FILE or key_command=COMMAND"
	if c.secret != nil {
		return key.With(c.secret)
	}
	return key
}

// ReadKey reads the key that the options name, or asks for it if the store needs one. It leaves a systemd credential to the daemon.
func (c *Config) ReadKey() (err error) {
	key := c.key()
	key.Prompt = true
	read := key.Read
	switch {
	case key.IsNamed():
	case !key.WouldPrompt():
		return nil
	default:
		isEncrypted := false
		// The daemon reports whatever is wrong with the store.
		err := c.glimpse(func(o *store.Opened) error {
			isEncrypted = o.IsEncrypted()
			return nil
		})
		if errors.Is(err, store.ErrVacant) && key.Required && c.Options.Create && !c.Options.ReadOnly() {
			read = key.ReadNew
		} else if !isEncrypted {
			return nil
		}
	}
	c.secret, err = read(string(c.Store))
	return err
}

// CheckKey returns an error if the key is why a daemon would refuse the store. The store may be in use.
func (c *Config) CheckKey() (refusal error) {
	_ = c.glimpse(func(o *store.Opened) error { // The daemon reports whatever is wrong with the store.
		refusal = storeopen.Unlock(o, c.key())
		return nil
	})
	return refusal
}

func (c *Config) glimpse(use func(*store.Opened) error) error {
	options := storeopen.CommandOptions(os.Stderr)
	options.Timeout = c.Options.Bucket.Timeout
	return store.Glimpse(c.Store, options, use)
}

// publicOptions returns the options that other users may see.
func (c *Config) publicOptions() []string {
	return slices.DeleteFunc(mountopt.Split(c.OptionLists), mountopt.IsKeyCommand)
}

func memoryFile(name string) (*os.File, error) {
	fd, err := unix.MemfdCreate("gpufs-"+name, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("cannot create the memory for the key: %w", err)
	}
	return os.NewFile(uintptr(fd), name), nil
}

func contentOf(file *os.File) ([]byte, error) {
	return io.ReadAll(io.NewSectionReader(file, 0, math.MaxInt64))
}

// packSecret returns nil if there is no secret.
func (c *Config) packSecret() (*os.File, error) {
	if c.secret == nil {
		return nil, nil
	}
	content, err := json.Marshal(confidential{c.secret, api.Text(c.Options.Key.Command)})
	if err != nil {
		return nil, err
	}
	defer clear(content)
	defer clear(c.secret)
	file, err := memoryFile(secretFile)
	if err != nil {
		return nil, err
	}
	if _, err := file.Write(content); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// secretForFirstDaemon runs in the supervisor, and returns nil if there is no secret.
func (c *Config) secretForFirstDaemon() (*os.File, error) {
	if !IsSpawned() || os.Getenv(secretVariable) == "" {
		return c.packSecret()
	}
	syscall.CloseOnExec(secretDescriptor)
	return os.NewFile(secretDescriptor, secretFile), nil
}

// takeSecret is for the first daemon.
func (d *daemon) takeSecret() error {
	file := d.take(secretFile)
	if file == nil {
		return nil
	}
	content, err := contentOf(file)
	defer clear(content)
	var given confidential
	// The command that started the mount may still have the file open.
	if err := errors.Join(err, file.Truncate(0), file.Close()); err != nil {
		return err
	}
	if err := json.Unmarshal(content, &given); err != nil {
		return errors.New("the key has not reached the daemon; mount again")
	}
	if given.Command != "" && d.config.Options.Key.Command != string(given.Command) {
		d.inherited.Options = append(d.inherited.Options, api.Text("key_command="+mountopt.Quote(string(given.Command))))
		d.config, err = d.inherited.config()
	}
	d.config.secret = given.Secret
	return err
}
