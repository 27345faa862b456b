package tests

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
)

// The front is the proxy through which mounts reach the S3 server, unless a test gives them one of its own. It runs in a
// separate process, because a test that touches a mapped file can otherwise wait for itself: its page fault waits for the daemon,
// the daemon waits for the proxy, and Go's garbage collector has stopped the proxy until the faulting thread stops too.
// For the same reason, a test must not touch a mapping of a mount that uses newProxy, except through readMapping.

// frontArgument makes the test binary run as the front.
const frontArgument = "-serve-s3-front"

// frontLifeline is the front's standard input, and closes when this process ends. The variable keeps it from being collected.
var frontLifeline io.WriteCloser

// startSharedFront returns the URL of a new front. pemFile has its certificate and key.
func startSharedFront(pemFile string) (url string, err error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	front := exec.Command(self, frontArgument, strconv.Itoa(s3Port), pemFile)
	if frontLifeline, err = front.StdinPipe(); err != nil {
		return "", err
	}
	output, err := front.StdoutPipe()
	if err != nil {
		return "", err
	}
	front.Stderr = os.Stderr
	if err := front.Start(); err != nil {
		return "", err
	}
	_, err = fmt.Fscanln(output, &url)
	return url, err
}

// serveSharedFront is the work of the front's process.
func serveSharedFront(port, pemFile string) error {
	var portErr, keyErr error
	s3Port, portErr = strconv.Atoi(port)
	serviceCertificate, keyErr = tls.LoadX509KeyPair(pemFile, pemFile)
	if err := errors.Join(portErr, keyErr); err != nil {
		return err
	}
	fmt.Println(startFront(toS3Server(), !withoutTLS).URL)
	_, err := io.Copy(io.Discard, os.Stdin)
	return err
}
