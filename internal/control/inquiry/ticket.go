package inquiry

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"

	"github.com/gpufs/gpufs/internal/policy"
)

// ticketName is followed by the name of a control socket.
const ticketName = policy.XattrPrefix + "ticket."

// TicketKey is a secret of the daemons of one mount. A daemon that takes a mount over sets it before it serves, so that
// tickets stay valid.
var TicketKey = rand.Text()

// TicketFor returns the ticket for a control socket that this process's mount issues. A client that presents it has proved
// that it can see the mount: the volume's root if atRoot is set, and otherwise some other file.
func TicketFor(socket string, atRoot bool) string {
	mac := hmac.New(sha256.New, []byte(TicketKey))
	mac.Write(fmt.Appendln(nil, atRoot, socket))
	return hex.EncodeToString(mac.Sum(nil))
}

// Ticket asks the mount of a path for a ticket to a control socket.
func Ticket(path, socket string) (string, error) {
	value, err := ask(path, ticketName+socket)
	return string(value), err
}
