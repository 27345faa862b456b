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

// proofName is followed by the name of a control socket too.
const proofName = policy.XattrPrefix + "proof."

// TicketKey is a secret of the daemons of one mount. A daemon that takes a mount over sets it before it serves, so that
// tickets stay valid.
var TicketKey = rand.Text()

// TicketFor returns the ticket for a control socket that this process's mount issues. A client that presents it has proved
// that it can see the mount: the volume's root if atRoot is set, and otherwise some other file.
func TicketFor(socket string, atRoot bool) string { return sign(fmt.Appendln(nil, atRoot, socket)) }

// ProofFor returns the proof of a file for a control socket. A client that presents it could read the file at some time, as if it
// had opened it. While a socket lasts, no other file gets that inode number.
func ProofFor(socket string, ino uint64) string { return sign(fmt.Appendln(nil, ino, socket)) }

func sign(message []byte) string {
	mac := hmac.New(sha256.New, []byte(TicketKey))
	mac.Write(message)
	return hex.EncodeToString(mac.Sum(nil))
}

// Ticket asks the mount of a path for a ticket to a control socket.
func Ticket(path, socket string) (string, error) {
	value, err := ask(path, ticketName+socket)
	return string(value), err
}

// Proof asks the mount for the proof of a regular file or a directory.
func Proof(path, socket string) (string, error) {
	value, err := ask(path, proofName+socket)
	return string(value), err
}
