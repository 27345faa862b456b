package quota

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestARefusedChargeGoesToNoAccount(t *testing.T) {
	var l Ledger
	l.SetLimit(Key{Directory, 2}, Amount{Bytes: 10, Files: NoLimit})
	accounts := l.AccountsOf(Owner{UID: 1, GID: 1, Directory: 3})
	l.Nest(3, 2)
	require.True(t, accounts.TryAdd(Amount{Bytes: 10}))
	require.False(t, accounts.TryAdd(Amount{Bytes: 1, Files: 1}))
	require.False(t, accounts.TryAdd(Amount{Bytes: NoLimit}))
	for _, key := range []Key{{User, 1}, {Group, 1}, {Directory, 2}, {Directory, 3}} {
		require.Equal(t, Amount{Bytes: 10}, l.Status(key).Used, key)
	}
}

func TestAQuotaIsNeverInsideItself(t *testing.T) {
	var l Ledger
	l.Add(Key{Directory, 2}, Amount{Files: 1})
	l.Add(Key{Directory, 3}, Amount{Files: 1})
	l.Nest(3, 2)
	l.Nest(2, 3)
	l.Nest(2, 2)
	l.Add(Key{Directory, 3}, Amount{Files: 1})
	require.Equal(t, Amount{Files: 3}, l.Status(Key{Directory, 2}).Used)
}

func TestAChargeAllocatesNothing(t *testing.T) {
	var l Ledger
	require.Zero(t, testing.AllocsPerRun(10, func() {
		accounts := l.AccountsOf(Owner{UID: 1000, GID: 1000, Directory: 1000})
		accounts.TryAdd(Amount{Files: 1})
	}))
}
