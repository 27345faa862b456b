package control

import (
	"context"
	"encoding/json"

	"github.com/gpufs/gpufs/internal/api"
)

// SendPart sends the next piece of a result that is too long for the daemon's memory. It has the type of the command's result,
// which is the last piece.
func SendPart[Result any](c *Call, part Result) error {
	encoded, err := json.Marshal(part)
	if err != nil {
		return err
	}
	return c.send(api.Reply{Type: api.Part, Result: encoded})
}

// DoInParts is like Do, for a command that uses SendPart. It returns all pieces in order. They come from one daemon, even if
// the command had to be sent again.
func DoInParts[Args, Result any](ctx context.Context, d *Daemon, command api.Command[Args, Result], args Args) ([]Result, error) {
	pending, err := Start(ctx, d, command, args)
	if err != nil {
		return nil, err
	}
	last, _, err := pending.Wait(nil)
	if err != nil {
		return nil, err
	}
	return append(pending.parts, last), nil
}

func (p *Pending[Result]) addPart(encoded json.RawMessage) error {
	var part Result
	err := json.Unmarshal(encoded, &part)
	p.parts = append(p.parts, part)
	return err
}
