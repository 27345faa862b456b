package txn

import "github.com/gpufs/gpufs/index"

// SetSetting stores a setting, or removes it if the text is empty. The store must have the feature `retention`.
//
// The next copy to this store would overwrite a copied setting, so changing one counts as a change of the store's own.
func (e *Edit) SetSetting(s index.Setting, text string) {
	e.batch.SetSetting(s, text)
	if s.IsCopied() {
		e.markDiverged()
	}
}
