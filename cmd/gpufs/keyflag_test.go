package main

import (
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/require"
)

func TestEveryCommandThatTakesAStoreTakesItsKey(t *testing.T) {
	for commands := []*cobra.Command{rootCommand()}; len(commands) > 0; commands = append(commands[1:], commands[0].Commands()...) {
		c := commands[0]
		// mount has the option key_file=.
		if c.Name() != "mount" && (strings.Contains(c.Use, "STORE") || strings.Contains(c.Use, "TARGET")) {
			require.NotNil(t, c.Flags().Lookup(keyFileFlag), c.CommandPath())
		}
	}
}
