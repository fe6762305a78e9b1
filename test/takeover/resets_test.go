//go:build linux

package takeover

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

const flagSYN, flagRST, flagACK = 0x02, 0x04, 0x10

// How far a stray segment's sequence number is from the right one.
const farBehind, farAhead = -1 << 29, 1 << 29

// testSpuriousReset has a backend send segments that are out of conntrack's window.
func testSpuriousReset(t *testing.T, c *cluster, n node) {
	backend := sandbox.Must(c.blue.Node.AddPod("late"))
	sandbox.Must(backend.Serve(backendPort))
	viaService := path{n.pod, testbed.To(testbed.TCP, c.addService(t, backend).ip[testbed.IPv4], servicePort)}
	sluice := n.startSluice(t, "")
	n.waitForCount(t, "iptables-nft -S FORWARD", "-j SLUICE-RESETS", 1)
	waitForBackend(t, backend, viaService)

	injectSegment := func(distance int32) (*testbed.Conn, net.PacketConn) {
		return sendOutOfWindowSegment(t, viaService, backend, n.pod.IP[testbed.IPv4], distance)
	}
	conn, _ := injectSegment(farBehind) // a late one does no harm, whether or not this kernel needs the guard for it
	heldConnections{viaService: conn}.expectBackend(t, backend)

	n.runShell(t, "iptables-nft -Z SLUICE-RESETS")
	conn, _ = injectSegment(farAhead)
	n.waitForCount(t, "iptables-nft -vS SLUICE-RESETS", "-c 1 ", 1)
	heldConnections{viaService: conn}.expectBackend(t, backend)

	sandbox.RequireNoError(t, sluice.Stop()) // or it would put the guard back
	n.runShell(t, "iptables-nft -F SLUICE-RESETS")
	conn, raw := injectSegment(farAhead)
	waitForSegment(t, raw, flagRST)
	if _, err := conn.Request(10 * time.Second); err == nil {
		t.Error("the connection survives without the guard too, so the test shows nothing")
	}
}

// testSpuriousResetAfterMasquerade has the stray segment reach the node itself, whose own TCP answers it.
func testSpuriousResetAfterMasquerade(t *testing.T, c *cluster, n node) {
	backend := sandbox.Must(c.blue.Node.AddPod("masqueraded"))
	sandbox.Must(backend.Serve(backendPort))
	viaNodePort := path{n.outside, testbed.To(testbed.TCP, n.IP[testbed.IPv4], c.addService(t, backend).nodePort)}
	n.startSluice(t, "nftables")
	n.waitForCount(t, "iptables-nft -S OUTPUT", "-j SLUICE-RESETS", 1)
	waitForBackend(t, backend, viaNodePort)

	conn, _ := sendOutOfWindowSegment(t, viaNodePort, backend, n.IP[testbed.IPv4], farAhead)
	n.waitForCount(t, "iptables-nft -vS SLUICE-RESETS", "-c 1 ", 1)
	heldConnections{viaNodePort: conn}.expectBackend(t, backend)
}

// sendOutOfWindowSegment opens a connection, and has the backend send a segment to peer at a distance from the right sequence number.
func sendOutOfWindowSegment(t *testing.T, p path, backend *testbed.Host, peer netip.Addr, distance int32) (*testbed.Conn, net.PacketConn) {
	var raw net.PacketConn
	sandbox.RequireNoError(t, backend.Do(func() (err error) { raw, err = net.ListenPacket("ip4:tcp", "0.0.0.0"); return err }))
	t.Cleanup(func() { raw.Close() })
	conn := sandbox.Must(p.from.Dial(p.to, testbed.DefaultTimeout))
	waitForSegment(t, raw, flagSYN)
	stray := buildOutOfWindowReply(waitForSegment(t, raw, flagACK), distance, backend.IP[testbed.IPv4], peer)
	sandbox.Must(raw.WriteTo(stray, &net.IPAddr{IP: peer.AsSlice()}))
	return conn, raw
}

// testAsymmetricRouting sends a pod's replies through the node, and the requests past it.
func testAsymmetricRouting(t *testing.T, c *cluster, n node) {
	n.startSluice(t, "")
	n.waitForCount(t, "iptables-nft -S FORWARD", "-j SLUICE-RESETS", 1)
	far := c.blue.Node
	n.runShell(t, "echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter /proc/sys/net/ipv4/conf/*/send_redirects")
	sandbox.Must(n.outside.Run("ip", "route", "add", c.blue.IP[testbed.IPv4].String(), "via", far.IP[testbed.IPv4].String()))
	sandbox.Must(far.Run("ip", "route", "add", n.outside.IP[testbed.IPv4].String(), "via", n.IP[testbed.IPv4].String()))
	n.runShell(t, "ipt -A FORWARD -p tcp --tcp-flags SYN,ACK SYN,ACK -m conntrack --ctstate INVALID -m comment --comment one-way")
	holdConnections(t, c.blue, path{n.outside, testbed.To(testbed.TCP, c.blue.IP[testbed.IPv4], backendPort)})
	n.waitForCount(t, "iptables-nft -vS FORWARD | grep one-way", "-c 0 ", 0)
}

func waitForSegment(t *testing.T, raw net.PacketConn, flags byte) []byte {
	t.Helper()
	sandbox.RequireNoError(t, raw.SetReadDeadline(time.Now().Add(testbed.DefaultTimeout)))
	for segment := make([]byte, 1500); ; {
		_, _, err := raw.ReadFrom(segment)
		if sandbox.RequireNoError(t, err); segment[13] == flags {
			return segment
		}
	}
}

// buildOutOfWindowReply acknowledges a segment, with a sequence number at a distance from the right one.
func buildOutOfWindowReply(segment []byte, distance int32, from, to netip.Addr) []byte {
	reply := slices.Concat(segment[2:4], segment[0:2], segment[8:12], segment[4:8], []byte{5 << 4, flagACK, 1, 0, 0, 0, 0, 0})
	binary.BigEndian.PutUint32(reply[4:], binary.BigEndian.Uint32(reply[4:])+uint32(distance))
	var sum uint32
	for pair := range slices.Chunk(slices.Concat(from.AsSlice(), to.AsSlice(), []byte{0, 6, 0, byte(len(reply))}, reply), 2) {
		sum += uint32(binary.BigEndian.Uint16(pair))
		sum = sum&0xffff + sum>>16
	}
	binary.BigEndian.PutUint16(reply[16:], ^uint16(sum))
	return reply
}
