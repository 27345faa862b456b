package main

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/quotas"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/spelling"
	"github.com/gpufs/gpufs/internal/text/usage"
)

// quotaResult is the output of --json. Its keys are never removed or renamed.
type quotaResult struct {
	Kind       string `json:"kind"`
	ID         uint64 `json:"id"`
	Name       string `json:"name"`
	UsedBytes  int64  `json:"used_bytes"`
	LimitBytes *int64 `json:"limit_bytes"`
	UsedFiles  int64  `json:"used_files"`
	LimitFiles *int64 `json:"limit_files"`
	Counting   bool   `json:"counting"`
}

func quotaResultOf(q quotas.Named) quotaResult {
	return quotaResult{string(q.Kind), q.ID, q.Name, q.UsedBytes, q.LimitBytes, q.UsedFiles, q.LimitFiles, q.Counting}
}

func quotaCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "quota",
		Short: "Limit and show what a directory, a user or a group stores",
		Long: "A quota limits the data, counted before compression, and the number of files and directories. A change that would pass\n" +
			"a limit fails with \"Disk quota exceeded\". Only root and the mount's owner can set quotas. Every user can list their own.",
		Example: "  gpufs quota set /mnt/x/projects/vision --size 2T\n  gpufs quota set /mnt/x --user alice --size 200G --files 1M\n" +
			"  gpufs quota list /mnt/x",
		RunE: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return usage.Errorf("unknown command %q; %s", args[0], spelling.Advice(args[0], "set", "clear", "list"))
			}
			return usage.Errorf("say what to do: gpufs quota set, clear or list")
		},
	}
	command.AddCommand(setQuotaCommand(), clearQuotaCommand(), listQuotasCommand())
	return command
}

func setQuotaCommand() *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:   "set PATH [--user U|--group G] [--size S] [--files N]",
		Short: "Set the limits of a directory, a user or a group",
		Long: "Set the limits of the directory PATH. With --user or --group, set those of a user or a group in the whole mount, whose\n" +
			"mountpoint is PATH. A limit that you leave out stays as it is. A limit of 0 allows nothing, and none removes the limit.",
		Example: "  gpufs quota set /mnt/x/projects/vision --size 2T\n  gpufs quota set /mnt/x --user alice --size 200G --files 1M\n" +
			"  gpufs quota set /mnt/x --group students --files none",
		Args: onePath,
		RunE: func(c *cobra.Command, args []string) error {
			bytes, sizeErr := limitFlag(c, "size", human.ParseBytes)
			files, filesErr := limitFlag(c, "files", human.ParseCount)
			if err := errors.Join(sizeErr, filesErr); err != nil {
				return usage.Mark(err)
			}
			if bytes == nil && files == nil {
				return usage.Errorf("give a limit, as in --size 100G or --files 1M")
			}
			return changeQuota(c, args[0], bytes, files, asJSON)
		},
	}
	command.Flags().String("size", "", "the most data before compression: a `size` such as 500M or 1.5T, or none")
	command.Flags().String("files", "", "the most files and directories: a `number` such as 5000 or 100k, or none")
	subjectFlags(command, &asJSON)
	return command
}

func clearQuotaCommand() *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:     "clear PATH [--user U|--group G]",
		Short:   "Remove both limits of a directory, a user or a group",
		Example: "  gpufs quota clear /mnt/x/projects/vision\n  gpufs quota clear /mnt/x --user alice",
		Args:    onePath,
		RunE: func(c *cobra.Command, args []string) error {
			return changeQuota(c, args[0], new(int64(api.RemoveLimit)), new(int64(api.RemoveLimit)), asJSON)
		},
	}
	subjectFlags(command, &asJSON)
	return command
}

// onePath names a stray argument, such as the unit in --size 10 GB.
func onePath(c *cobra.Command, args []string) error {
	if len(args) > 1 {
		return fmt.Errorf("%q is one argument too many; write a limit as in --size 10G, and an owner as in --user alice", args[1])
	}
	return cobra.ExactArgs(1)(c, args)
}

func subjectFlags(command *cobra.Command, asJSON *bool) {
	// As lists, these show a repeated flag, which would otherwise silently replace the first one.
	command.Flags().StringArray(string(api.UserQuota), nil, "the `name` or the id of a user")
	command.Flags().StringArray(string(api.GroupQuota), nil, "the `name` or the id of a group")
	jsonFlag(command, asJSON)
}

func subjectOf(c *cobra.Command, path string) (quotas.Subject, error) {
	subject := quotas.Subject{Kind: api.DirectoryQuota, Path: path}
	for _, kind := range []api.QuotaKind{api.UserQuota, api.GroupQuota} {
		// GetStringArray would lose an empty name, and the quota would then be the directory's.
		for _, name := range c.Flag(string(kind)).Value.(interface{ GetSlice() []string }).GetSlice() {
			if subject.Kind != api.DirectoryQuota {
				return subject, usage.Errorf("give --user or --group only once; run one command for each quota")
			}
			subject.Kind, subject.Account = kind, name
		}
	}
	return subject, nil
}

// limitFlag returns nil if the flag was not given.
func limitFlag(c *cobra.Command, name string, parse func(string) (int64, error)) (*int64, error) {
	flag := c.Flag(name)
	if !flag.Changed {
		return nil, nil
	}
	if word := strings.ToLower(flag.Value.String()); word == "none" || word == "unlimited" {
		return new(int64(api.RemoveLimit)), nil
	}
	limit, err := parse(flag.Value.String())
	if err != nil {
		return nil, fmt.Errorf("--%s: %w, or none", name, err)
	}
	return &limit, nil
}

func changeQuota(c *cobra.Command, path string, bytes, files *int64, asJSON bool) error {
	subject, err := subjectOf(c, path)
	if err != nil {
		return err
	}
	before, q, err := quotas.Set(c.Context(), subject, bytes, files)
	if err != nil {
		return err
	}
	owner := fmt.Sprintf("%s %s", q.Kind, q.Name)
	switch {
	case asJSON:
		err = printJSON(quotaResultOf(q))
	case q.HasLimit():
		fmt.Printf("The %s has %s and %s; its limits are %s and %s.\n", human.Escape(owner), human.Bytes(q.UsedBytes), human.Files(q.UsedFiles),
			formatLimit(q.LimitBytes, human.Bytes, "any size"), formatLimit(q.LimitFiles, human.Files, "any number of files"))
	case before.HasLimit():
		fmt.Printf("Removed the quota of the %s.\n", human.Escape(owner))
	default:
		fmt.Printf("The %s has no quota.\n", human.Escape(owner))
	}
	if isUsedUp(q.Quota) {
		human.Tell(os.Stderr, "warning: the "+owner+" is already at or over a limit, and can add nothing more; the value none removes a limit")
	}
	return err
}

func formatLimit(limit *int64, format func(int64) string, none string) string {
	if limit == nil {
		return none
	}
	return format(*limit)
}

func isUsedUp(q api.Quota) bool {
	return q.LimitBytes != nil && q.UsedBytes >= *q.LimitBytes || q.LimitFiles != nil && q.UsedFiles >= *q.LimitFiles
}

func listQuotasCommand() *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:   "list TARGET",
		Short: "Show the usage and the limits of users, groups and directories",
		Long: "Show every user and group that has files or a limit, and every directory that has a limit. TARGET is a path in a mount,\n" +
			"or a store. A user who is neither root nor the mount's owner sees themselves, their groups, and the directories of either.",
		Example: "  gpufs quota list /mnt/x",
		Args:    cobra.ExactArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			list, err := quotas.List(c.Context(), args[0], keyOf(c))
			if err != nil {
				return err
			}
			if !asJSON {
				return printQuotas(list)
			}
			results := make([]quotaResult, len(list))
			for i, q := range list {
				results[i] = quotaResultOf(q)
			}
			return printJSON(results)
		},
	}
	jsonFlag(command, &asJSON)
	return takesKey(command)
}

func printQuotas(list []quotas.Named) error {
	if len(list) == 0 {
		fmt.Println("You have no files and no quotas here.")
		return nil
	}
	count := func(n int64) string { return strconv.FormatInt(n, 10) }
	out := bufio.NewWriter(os.Stdout)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	// Flush reports a failed write.
	_, _ = fmt.Fprintln(table, "KIND\tDATA\tLIMIT\tFILES\tLIMIT\tNAME")
	for _, q := range list {
		note := ""
		if q.Counting {
			note = "  (still counting)"
		} else if isUsedUp(q.Quota) {
			note = "  (used up)"
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%d\t%s\t%s%s\n", q.Kind, human.Bytes(q.UsedBytes), formatLimit(q.LimitBytes, human.Bytes, "-"),
			q.UsedFiles, formatLimit(q.LimitFiles, count, "-"), human.Escape(q.Name), note)
	}
	return errors.Join(table.Flush(), out.Flush())
}
