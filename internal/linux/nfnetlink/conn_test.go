//go:build linux

package nfnetlink_test

import (
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
	"sluice/test/framework/sandbox"
)

func newTableMessage(command uint8, name string) nfnetlink.Message {
	return nfnetlink.Message{
		Subsystem: unix.NFNL_SUBSYS_NFTABLES, Command: command, Family: unix.NFPROTO_IPV4,
		Attrs: nfnetlink.Attrs{}.Text(unix.NFTA_TABLE_NAME, name),
	}
}

// createTables makes tables whose dump takes about 240 bytes each.
func createTables(t *testing.T, conn *nfnetlink.Conn, tableCount int) {
	for i := range tableCount {
		sandbox.RequireNoError(t, conn.Batch([]nfnetlink.Message{newTableMessage(unix.NFT_MSG_NEWTABLE, fmt.Sprintf("%0200d", i))}))
	}
}

func TestLostReplyTimesOut(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		*nfnetlink.ReplyTimeout = 50 * time.Millisecond
		var conn nfnetlink.Conn
		defer conn.Close()
		// The kernel does not reply to NLMSG_NOOP.
		if _, err := conn.Fetch(nfnetlink.Message{Command: uint8(netlink.Noop)}); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("Fetch: got %v, expected a timeout", err)
		}
		if err := conn.Dump(nfnetlink.Message{Command: uint8(netlink.Noop)}, func(nfnetlink.Message) {}); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("Dump: got %v, expected a timeout", err)
		}
		*nfnetlink.ReplyTimeout = time.Minute
		createTables(t, &conn, 1)
	})
}

func TestInterruptedLargeDumpIsAnError(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		var reader, writer nfnetlink.Conn
		createTables(t, &writer, 2000)
		changed := false
		err := reader.Dump(newTableMessage(unix.NFT_MSG_GETTABLE, ""), func(nfnetlink.Message) {
			if !changed {
				changed = true
				sandbox.RequireNoError(t, writer.Batch([]nfnetlink.Message{newTableMessage(unix.NFT_MSG_NEWTABLE, "late")}))
			}
		})
		if !errors.Is(err, nfnetlink.ErrDumpInterrupted) {
			t.Errorf("got %v, expected ErrDumpInterrupted", err)
		}
	})
}

func TestSmallDumpIsConsistentUnderConcurrentChanges(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		const tableCount = 500
		var reader, writer nfnetlink.Conn
		createTables(t, &writer, tableCount)
		// Moving the first table to the end shifts the dump's cursor, which is an index.
		go func() {
			for i := 0; t.Context().Err() == nil; i++ {
				name := fmt.Sprintf("%0200d", i%tableCount)
				_ = writer.Batch([]nfnetlink.Message{newTableMessage(unix.NFT_MSG_DELTABLE, name), newTableMessage(unix.NFT_MSG_NEWTABLE, name)})
				time.Sleep(time.Millisecond)
			}
		}()
		for successCount := 0; successCount < 200; {
			names, replyCount := map[string]bool{}, 0
			err := reader.Dump(newTableMessage(unix.NFT_MSG_GETTABLE, ""), func(m nfnetlink.Message) {
				names[m.Attrs.Get(unix.NFTA_TABLE_NAME).AsText()] = true
				replyCount++
			})
			if errors.Is(err, nfnetlink.ErrDumpInterrupted) {
				continue
			}
			successCount++
			if err != nil || len(names) != tableCount || replyCount != tableCount {
				t.Fatalf("got %d replies with %d names and error %v, expected %d", replyCount, len(names), err, tableCount)
			}
		}
	})
}
