package userspace

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/windows/svc"
	"golang.org/x/sys/windows/svc/mgr"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sluicebin"
)

// netshLogVar makes this program a netsh that only records its arguments in that file.
const netshLogVar = "SLUICE_TEST_NETSH_LOG"

func TestMain(m *testing.M) {
	if path := os.Getenv(netshLogVar); path != "" {
		log := must(os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600))
		must(fmt.Fprintln(log, strings.Join(os.Args[1:], "|")))
		return
	}
	if sluicebin.Path() == "" {
		fmt.Println("FAIL: SLUICE_TEST_BINARY must name sluice.exe, as tools/test wine does")
		os.Exit(1)
	}
	os.Exit(m.Run())
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// tempDir removes files one by one, since os.RemoveAll fails under Wine.
func tempDir(t *testing.T) string {
	dir := must(os.MkdirTemp("", "sluice-"))
	t.Cleanup(func() {
		for _, path := range append(must(filepath.Glob(filepath.Join(dir, "*"))), dir) {
			_ = os.Remove(path)
		}
	})
	return dir
}

// sockets are a TCP and a UDP socket on one port.
func sockets(t *testing.T) (net.Listener, net.PacketConn, netip.AddrPort) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	packets := must(net.ListenPacket("udp", listener.Addr().String()))
	t.Cleanup(func() { listener.Close(); packets.Close() })
	return listener, packets, at(listener.Addr().String())
}

func freeAddr(t *testing.T) netip.AddrPort {
	listener, packets, addr := sockets(t)
	check(t, errors.Join(listener.Close(), packets.Close()))
	return addr
}

func backend(t *testing.T, name string) netip.AddrPort {
	listener, packets, addr := sockets(t)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_, _ = conn.Read([]byte{0})
			_, _ = conn.Write([]byte(name))
			conn.Close()
		}
	}()
	go func() {
		for _, from, err := packets.ReadFrom([]byte{0}); err == nil; _, from, err = packets.ReadFrom([]byte{0}) {
			_, _ = packets.WriteTo([]byte(name), from)
		}
	}()
	return addr
}

func ask(network string, to netip.AddrPort) string {
	conn, err := net.DialTimeout(network, to.String(), time.Second)
	if err != nil {
		return ""
	}
	defer conn.Close()
	reply := make([]byte, 10)
	_ = conn.SetDeadline(time.Now().Add(time.Second))
	_, _ = conn.Write([]byte("?"))
	n, _ := conn.Read(reply)
	return string(reply[:n])
}

// reaches waits until both protocols are answered by a backend, or by none if that is empty.
func reaches(t *testing.T, to netip.AddrPort, backend string) {
	t.Helper()
	for _, network := range []string{"tcp", "udp"} {
		check(t, testbed.WaitUntil(func() error {
			if got := ask(network, to); got != backend {
				return fmt.Errorf("%s/%s: got %q, expected %q", to, network, got, backend)
			}
			return nil
		}))
	}
}

func publish(t *testing.T, path string, manifests ...string) {
	check(t, testbed.WaitUntil(func() error { return os.WriteFile(path, []byte(strings.Join(manifests, "")), 0o600) }))
}

// start returns a function that ends the process, as a crash would.
func start(t *testing.T, env []string, args ...string) (kill func()) {
	var log strings.Builder
	cmd := exec.Command(sluicebin.Path(), args...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), env...), &log, &log
	check(t, cmd.Start())
	kill = func() { _, _ = cmd.Process.Kill(), cmd.Wait() }
	t.Cleanup(func() {
		if kill(); t.Failed() {
			t.Log(&log)
		}
	})
	return kill
}

func TestTheDefaultModeRelays(t *testing.T) {
	path, web, nodePort := filepath.Join(tempDir(t), "web.yaml"), freeAddr(t), freeAddr(t)
	publish(t, path, service("web", "type: NodePort,", web, nodePort.Port(), backend(t, "a")))
	start(t, nil, "--manifests="+path)
	reaches(t, web, "a")
	reaches(t, nodePort, "a")
	publish(t, path, service("web", "", web, 0, backend(t, "b")))
	reaches(t, web, "b")
	reaches(t, nodePort, "")
}

func TestServiceAddresses(t *testing.T) {
	dir := tempDir(t)
	path, log := filepath.Join(dir, "web.yaml"), filepath.Join(dir, "netsh.log")
	check(t, os.WriteFile(filepath.Join(dir, "netsh.exe"), must(os.ReadFile(must(os.Executable()))), 0o700))
	env := []string{"PATH=" + dir, netshLogVar + "=" + log, "INTERFACE_TO_ADD_SERVICE_IP=Ethernet 2"}
	var expected string
	ran := func(verb, address string) {
		t.Helper()
		expected += fmt.Sprintf("interface|ipv4|%s|address|name=Ethernet 2|address=%s\n", verb, address)
		check(t, testbed.WaitUntil(func() error {
			if got, _ := os.ReadFile(log); string(got) != expected {
				return fmt.Errorf("netsh ran as\n%sexpected\n%s", got, expected)
			}
			return nil
		}))
	}
	a, local := backend(t, "a"), freeAddr(t)
	web, other := service("web", "", at("10.96.0.1:80"), 0, a), service("other", "", at("10.96.0.2:80"), 0, a)

	publish(t, path, web, other)
	kill := start(t, env, "--manifests="+path)
	expected = "interface|ipv4|add|address|name=Ethernet 2|address=10.96.0.1/32|store=active|skipassource=true\n"
	ran("add", "10.96.0.2/32|store=active|skipassource=true")
	publish(t, path, other)
	ran("delete", "10.96.0.1|store=active")
	publish(t, path, other, service("local", "", local, 0, a))
	reaches(t, local, "a")
	kill()

	for range 2 { // the second finds nothing to do
		cleanup := exec.Command(sluicebin.Path(), "--cleanup")
		cleanup.Env = append(os.Environ(), env...)
		must(cleanup.CombinedOutput())
	}
	ran("delete", "10.96.0.2|store=active")
}

func TestWindowsService(t *testing.T) {
	path, web := filepath.Join(tempDir(t), "web.yaml"), freeAddr(t)
	publish(t, path, service("web", "", web, 0, backend(t, "a")))
	manager := must(mgr.Connect())
	t.Cleanup(func() { _ = manager.Disconnect() })
	installed := must(manager.CreateService(fmt.Sprint("sluice-test-", web.Port()), must(filepath.Abs(sluicebin.Path())), mgr.Config{},
		"--windows-service", "--manifests="+path))
	t.Cleanup(func() { _, _ = installed.Delete(), installed.Close() })
	becomes := func(state svc.State) {
		t.Helper()
		check(t, testbed.WaitUntil(func() error {
			if status := must(installed.Query()); status.State != state || status.Win32ExitCode != 0 {
				return fmt.Errorf("the service is %+v, expected state %d", status, state)
			}
			return nil
		}))
	}
	check(t, installed.Start())
	becomes(svc.Running)
	reaches(t, web, "a")
	must(installed.Control(svc.Stop))
	becomes(svc.Stopped)
	reaches(t, web, "")
}

func TestKernelspaceIsRefused(t *testing.T) {
	path := filepath.Join(tempDir(t), "config.yaml")
	publish(t, path, "{apiVersion: kubeproxy.config.k8s.io/v1alpha1, kind: KubeProxyConfiguration, mode: kernelspace, winkernel: {enableDSR: true}}")
	if output, err := exec.Command(sluicebin.Path(), "--config="+path).CombinedOutput(); err == nil || !strings.Contains(string(output), "use userspace") {
		t.Errorf("%v\n%s", err, output)
	}
}

func TestDemo(t *testing.T) {
	if output, err := exec.Command(sluicebin.Path(), "demo").CombinedOutput(); err != nil || !strings.Contains(string(output), "has changed") {
		t.Errorf("%v\n%s", err, output)
	}
}
