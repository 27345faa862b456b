package blocks

import (
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
)

// The daemon stores a client's payloads without decoding them. Such a payload may be crafted so that decoders disagree
// about it, so its record is marked, by a recipe with a level that no setting has.

// ClientRecipe returns the recipe of a block that a client has encoded. An uncompressed block needs no mark, and gets none.
func ClientRecipe(c codec.Codec) index.Recipe { return index.RecipeOf(codec.Setting{Codec: c}) }

// IsFromClient reports whether a block's payload was compressed by a client.
func IsFromClient(b index.Block) bool {
	return b.Codec != codec.None && b.Recipe == ClientRecipe(b.Codec)
}
