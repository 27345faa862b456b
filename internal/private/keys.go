package private

import "github.com/gpufs/gpufs/internal/crypt"

// SetKeys gives a *volume.Store the keys of an encrypted store. Package volume sets it.
var SetKeys func(store DescribedStore, keys *crypt.Keyring)
