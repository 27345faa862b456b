package main

import (
	"fmt"
	"os"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
)

// These types are the output of --json. Their keys are never removed or renamed.
type (
	keySlotResult struct {
		Number uint32    `json:"number"`
		Name   string    `json:"name"`
		Added  time.Time `json:"added"`
		InUse  bool      `json:"in_use"`
	}
	keyListResult struct {
		Slots         []keySlotResult `json:"slots"`
		Generation    uint32          `json:"generation"`
		NeedsRotation bool            `json:"needs_rotation"`
	}
)

const rotationAdvice = "Whoever had a removed key may have kept the master key. To lock them out, run gpufs key rotate."

func keyCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "key",
		Short: "Manage the keys of an encrypted store",
		Long: "An encrypted store has a master key, and a slot for each key or passphrase that unlocks it.\n" +
			"STORE is a store or its mountpoint. While it is mounted, root and the mount's owner need no key for these commands.",
		Example: "  gpufs key add /mnt/x --new-key-file /root/new.key\n  gpufs key remove /mnt/x --slot 1\n  gpufs key list /mnt/x",
		RunE:    needsSubcommand,
	}
	command.AddCommand(
		keyAddCommand(),
		keyRemoveCommand(),
		keyListCommand(),
		keyRotateCommand(),
	)
	return command
}

func keyAddCommand() *cobra.Command {
	var name string
	var asJSON bool
	command := takesKey(&cobra.Command{
		Use:   "add STORE",
		Short: "Let one more key or passphrase unlock a store",
		Long: "Let one more key or passphrase unlock a store. Without --new-key-file, it is asked for.\n" +
			"To change a passphrase, add the new one, and then remove the old one.",
		Example: "  gpufs key add /mnt/x --name alice\n  gpufs key add /data/store --key-file old.key --new-key-file new.key",
		Args:    cobra.ExactArgs(1),
	})
	newKey := keyFlag(command, "new-key-file")
	command.Flags().StringVar(&name, "name", "", "give the slot this `name`")
	jsonFlag(command, &asJSON)
	command.RunE = func(c *cobra.Command, args []string) error {
		if err := crypt.CheckSlotName(name); err != nil {
			return usage.Mark(err)
		}
		t, err := findTarget(c, args[0])
		if err != nil {
			return err
		}
		change, err := t.AddKey(c.Context(), *newKey, name)
		if err != nil {
			return err
		}
		return printKeyChange("Added", change, "", asJSON)
	}
	return command
}

func keyRemoveCommand() *cobra.Command {
	var slot string
	var asJSON bool
	command := takesKey(&cobra.Command{
		Use:   "remove STORE",
		Short: "Remove one of a store's keys",
		Long: "Remove the key that you give. With --slot, remove that slot instead; any of the store's keys allows it.\n" +
			"The last key cannot be removed. A mount goes on working after its key is removed.\n" + rotationAdvice,
		Example: "  gpufs key remove /mnt/x --slot alice\n  gpufs key remove /data/store --key-file old.key",
		Args:    cobra.ExactArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			if c.Flags().Changed("slot") && slot == "" {
				return usage.Errorf("--slot is empty; give a number or a name from gpufs key list")
			}
			t, err := findTarget(c, args[0])
			if err != nil {
				return err
			}
			change, err := t.RemoveKey(c.Context(), slot)
			if err != nil {
				return err
			}
			return printKeyChange("Removed", change, rotationAdvice+"\n", asJSON)
		},
	})
	command.Flags().StringVar(&slot, "slot", "", "remove the slot with this `number` or name")
	jsonFlag(command, &asJSON)
	return command
}

func printKeyChange(verb string, change api.KeyChange, advice string, asJSON bool) error {
	if asJSON {
		return printJSON(keySlotResult(change.Slot))
	}
	name := ""
	if change.Slot.Name != "" {
		name = " (" + human.Escape(change.Slot.Name) + ")"
	}
	fmt.Printf("%s slot %d%s. The store has %s.\n%s", verb, change.Slot.Number, name, human.Count(int64(change.Slots), "key", "keys"), advice)
	return nil
}

func keyListCommand() *cobra.Command {
	var asJSON bool
	command := takesKey(&cobra.Command{
		Use:     "list STORE",
		Short:   "List a store's keys",
		Long:    "List the slots of a store. The one in use is that of the key which you give, or else that of the mount's key.",
		Example: "  gpufs key list /mnt/x\n  gpufs key list s3://backups/node7 --key-file backup.key",
		Args:    cobra.ExactArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			t, err := findTarget(c, args[0])
			if err != nil {
				return err
			}
			list, err := t.ListKeys(c.Context())
			if err != nil {
				return err
			}
			return printKeys(list, asJSON)
		},
	})
	jsonFlag(command, &asJSON)
	return command
}

func printKeys(list api.KeyList, asJSON bool) error {
	if asJSON {
		result := keyListResult{Generation: list.Generation, NeedsRotation: list.NeedsRotation}
		for _, slot := range list.Slots {
			result.Slots = append(result.Slots, keySlotResult(slot))
		}
		return printJSON(result)
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	// Flush reports a failed write.
	_, _ = fmt.Fprintln(table, "SLOT\tADDED\tIN USE\tNAME")
	for _, slot := range list.Slots {
		inUse, name := "no", "-"
		if slot.InUse {
			inUse = "yes"
		}
		if slot.Name != "" {
			name = human.Escape(slot.Name)
		}
		_, _ = fmt.Fprintf(table, "%d\t%s\t%s\t%s\n", slot.Number, slot.Added.Local().Format(time.DateTime), inUse, name)
	}
	if list.NeedsRotation {
		_, _ = fmt.Fprintln(table, "A removed key or an old master key may still give access. Run gpufs key rotate, and let it finish.")
	}
	return table.Flush()
}
