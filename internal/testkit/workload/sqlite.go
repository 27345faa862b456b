package workload

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	transactionsPerStep = 10
	keptRows            = 500
)

// sqlite runs transactions that each add a row and count themselves. If it may sync, it uses a write-ahead log, and
// otherwise a rollback journal.
type sqlite struct {
	Config
	acknowledged int
}

func newSQLite(config Config) (*sqlite, error) {
	s := &sqlite{Config: config}
	mode := "delete"
	if config.Syncs {
		mode = "wal"
	}
	return s, s.run(`pragma journal_mode=`+mode+`;
		create table rows(id integer primary key, text); create index by_text on rows(text);
		create table counter(n); insert into counter values(0);`, mode+"\n")
}

func (s *sqlite) path() string { return filepath.Join(s.Dir, "db") }

func (s *sqlite) run(script, want string) error {
	if !s.Syncs {
		script = "pragma synchronous=off;\n" + script
	}
	command := exec.Command("sqlite3", "-bail", "-init", os.DevNull, s.path())
	command.Stdin = strings.NewReader(script)
	output, err := command.CombinedOutput()
	if err == nil && string(output) != want {
		err = fmt.Errorf("want %q", want)
	}
	if err != nil {
		return fmt.Errorf("sqlite3 printed %q: %w", output, err)
	}
	return nil
}

func (s *sqlite) step() error {
	transaction := fmt.Sprintf(`begin; update counter set n = n + 1; insert into rows select n, hex(randomblob(300)) from counter;
		delete from rows where id <= (select n from counter) - %d; commit;`+"\n", keptRows)
	if err := s.run(strings.Repeat(transaction, transactionsPerStep), ""); err != nil {
		return err
	}
	s.acknowledged += transactionsPerStep
	return s.verify()
}

func (s *sqlite) verify() error {
	file, err := os.Open(s.path())
	if err != nil {
		return err
	}
	if err := errors.Join(unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED), file.Close()); err != nil {
		return err
	}
	return s.run(`pragma integrity_check; select n, count(*), max(id) from counter, rows;`,
		fmt.Sprintf("ok\n%d|%d|%[1]d\n", s.acknowledged, min(s.acknowledged, keptRows)))
}
