package daemon

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// The supervisor holds the socket for metrics, so a scrape waits during a restart, and no other program can take the port.

func (d *daemon) metricsFile() string { return metricsPrefix + d.config.Options.Metrics }

// bindMetrics does not accept connections yet.
func (d *daemon) bindMetrics() error {
	address := d.config.Options.Metrics
	if address == "" {
		return nil
	}
	var listener net.Listener
	var err error
	d.metricsSocket = d.take(d.metricsFile())
	if d.metricsSocket != nil {
		listener, err = net.FileListener(d.metricsSocket)
	}
	// A daemon that has failed to take over may have shut the socket down.
	if d.metricsSocket == nil || !isListening(d.metricsSocket) {
		if listener != nil {
			_ = listener.Close()
		}
		if listener, err = net.Listen("tcp", address); err == nil {
			d.metricsSocket, err = listener.(*net.TCPListener).File()
		}
	}
	if errors.Is(err, syscall.EADDRINUSE) && d.inheritedMetricsOnSamePort() != nil {
		return nil
	} else if err != nil {
		return fmt.Errorf("cannot serve metrics: %w; choose another address or port", err)
	}
	d.metricsListener = listener
	return nil
}

func isListening(socket *os.File) bool {
	listening, err := unix.GetsockoptInt(int(socket.Fd()), unix.SOL_SOCKET, unix.SO_ACCEPTCONN)
	return err == nil && listening != 0
}

// inheritedMetricsOnSamePort returns the last daemon's socket if only the host has changed, and otherwise nil.
func (d *daemon) inheritedMetricsOnSamePort() *os.File {
	_, port, _ := net.SplitHostPort(d.config.Options.Metrics) // The option has been checked.
	for name, socket := range d.link.Files {
		if strings.HasPrefix(name, metricsPrefix) && strings.HasSuffix(name, ":"+port) {
			return socket
		}
	}
	return nil
}

// bindPostponedMetrics binds an address that the last daemon's socket was in the way of.
func (d *daemon) bindPostponedMetrics() error {
	old := d.inheritedMetricsOnSamePort()
	if d.metricsListener != nil || old == nil {
		return nil
	}
	// This frees the port, whoever has a descriptor of the socket.
	if err := unix.Shutdown(int(old.Fd()), unix.SHUT_RD); err != nil {
		return err
	}
	if err := d.bindMetrics(); err != nil || d.metricsListener != nil {
		return err
	}
	return fmt.Errorf("cannot serve metrics: %s is in use; choose another address or port", d.config.Options.Metrics)
}

func (d *daemon) closeMetrics() {
	if d.metricsListener != nil {
		_ = errors.Join(d.metricsListener.Close(), d.metricsSocket.Close()) // Nothing is written to them.
	}
}
