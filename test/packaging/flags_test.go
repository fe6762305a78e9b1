//go:build linux

package packaging

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"sluice/test/framework/sandbox"
)

// writeConfig returns the file that a proxy writes for its arguments, and its log.
func writeConfig(t *testing.T, program string, args ...string) (file, log string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "written.yaml")
	_, log = captureOutput(t, exec.Command(program, append(args, "--write-config-to="+path)...))
	return string(sandbox.Must(os.ReadFile(path))), log
}

// assertSameSettings requires that Sluice and kube-proxy write the same file, and returns Sluice's log.
func assertSameSettings(t *testing.T, args ...string) (log string) {
	t.Helper()
	expected, _ := writeConfig(t, "kube-proxy", args...)
	got, log := writeConfig(t, getBinaryPath(), args...)
	got = strings.Replace(got, "\nmode: \"\"\n", "\nmode: iptables\n", 1) // Sluice keeps an unset mode unset
	if diff := cmp.Diff(expected, got); diff != "" {
		t.Errorf("with %q (-kube-proxy +Sluice):\n%s", args, diff)
	}
	return log
}

// listKubeProxyFlags asks kube-proxy for all its flags, hidden ones too, with their defaults.
func listKubeProxyFlags(t *testing.T) map[string]string {
	_, log := writeConfig(t, "kube-proxy", "-v=1")
	flags := map[string]string{}
	for _, match := range regexp.MustCompile(`FLAG: (--\S+)="(.*)"`).FindAllStringSubmatch(log, -1) {
		flags[match[1]] = strings.Trim(match[2], "[]")
	}
	if len(flags) < 50 {
		t.Fatalf("kube-proxy did not list its flags:\n%s", log)
	}
	flags["--v"] = "0"
	delete(flags, "--write-config-to")
	return flags
}

func TestKubeProxysFlagsAndDefaults(t *testing.T) {
	requireProgram(t, "kube-proxy")
	var args []string
	for name, value := range listKubeProxyFlags(t) {
		if name != "--cluster-cidr" { // kube-proxy refuses its own default
			args = append(args, name+"="+value)
		}
	}
	if log := assertSameSettings(t, args...) + assertSameSettings(t); log != "" {
		t.Errorf("defaults are reported:\n%s", log)
	}
}

// nonDefaultFlags gives each setting that has a flag another value than its default.
var nonDefaultFlags = strings.Fields(`
	--bind-address=fd00::1 --bind-address-hard-fail --cluster-cidr=10.0.0.0/8,fd00::/16 --config-sync-period=1m
	--conntrack-max-per-core=1 --conntrack-min=2 --conntrack-tcp-be-liberal --conntrack-tcp-timeout-close-wait=3s
	--conntrack-tcp-timeout-established=4s --conntrack-udp-timeout=5s --conntrack-udp-timeout-stream=6s
	--detect-local-mode=BridgeInterface --feature-gates=LoggingAlphaOptions=true --healthz-bind-address=[::]:7
	--hostname-override=node --iptables-localhost-nodeports=false --iptables-masquerade-bit=8
	--iptables-min-sync-period=0s --iptables-sync-period=9s --ipvs-exclude-cidrs=1.0.0.0/8,2.0.0.0/8
	--ipvs-min-sync-period=10s --ipvs-scheduler=lc --ipvs-strict-arp --ipvs-sync-period=11s --ipvs-tcp-timeout=12s
	--ipvs-tcpfin-timeout=13s --ipvs-udp-timeout=14s --kube-api-burst=15 --kube-api-content-type=application/json
	--kube-api-qps=1.5 --kubeconfig=/k --log-flush-frequency=16s --log-json-info-buffer-size=1Ki --log-json-split-stream
	--log-text-info-buffer-size=2Ki --log-text-split-stream --masquerade-all --metrics-bind-address=0.0.0.0:17
	--nodeport-addresses=3.0.0.0/8 --oom-score-adj=18 --pod-bridge-interface=br0 --pod-interface-name-prefix=veth
	--profiling --v=2 --vmodule=a=3,b*=4`)

func TestFlagsSetWhatTheyDoInKubeProxy(t *testing.T) {
	requireProgram(t, "kube-proxy")
	others := strings.Fields(`--boot-id-file --machine-id-file --cleanup --config --help --init-only --master --version
		--healthz-port --metrics-port --proxy-mode --logging-format --show-hidden-metrics-for-version`)
	for name := range listKubeProxyFlags(t) {
		if !slices.Contains(others, name) && !slices.ContainsFunc(nonDefaultFlags, func(arg string) bool { return strings.HasPrefix(arg+"=", name+"=") }) {
			t.Errorf("%s is not compared", name)
		}
	}
	for _, mode := range []string{"", "iptables", "nftables", "ipvs"} {
		assertSameSettings(t, "--proxy-mode="+mode, "--logging_format=json")
		assertSameSettings(t, append(nonDefaultFlags, "--proxy-mode="+mode)...)
	}
}

func TestFilesMeanWhatTheyDoToKubeProxy(t *testing.T) {
	requireProgram(t, "kube-proxy")
	const header = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"
	full, _ := writeConfig(t, "kube-proxy", nonDefaultFlags...)
	for _, file := range []string{
		strings.ReplaceAll(full, "splitStream: true", ""), // which kube-proxy loses when it reads a file
		header + "mode: ipvs",
		header + "mode: nftables\nnftables: {masqueradeAll: true, masqueradeBit: 0, minSyncPeriod: 0s}",
		header + "bindAddress: '::'\nconntrack: {maxPerCore: 0, tcpCloseWaitTimeout: 0s}\noomScoreAdj: 0",
		header + "healthzBindAddress: 10.0.0.1\nmetricsBindAddress: ''\nunknown: 1",
	} {
		config := "--config=" + writeFile(t, filepath.Join(t.TempDir(), "config.conf"), file)
		assertSameSettings(t, config)
		assertSameSettings(t, config, "--hostname-override=other", "-v=3", "--kubeconfig=/ignored", "--masquerade-all", "--oom-score-adj=5")
	}
}

func TestGeneratedFilesLoadWithoutAWord(t *testing.T) {
	requireProgram(t, "kube-proxy", "kubeadm")
	printed := runProgram(t, "kubeadm", "config", "print", "init-defaults", "--component-configs=KubeProxyConfiguration")
	documents := strings.Split(printed, "---\n")
	files := []string{documents[len(documents)-1]}
	for _, mode := range []string{"iptables", "nftables", "ipvs"} {
		file, _ := writeConfig(t, "kube-proxy", "--proxy-mode="+mode)
		files = append(files, file)
	}
	config := func(file string) string {
		return "--config=" + writeFile(t, filepath.Join(t.TempDir(), "config.conf"), file)
	}
	for _, file := range files {
		if log := assertSameSettings(t, config(file)); log != "" {
			t.Errorf("%s\nis met with\n%s", file, log)
		}
	}
	whole, _ := writeConfig(t, getBinaryPath(), config(printed))
	if part, _ := writeConfig(t, getBinaryPath(), config(files[0])); whole != part {
		t.Errorf("kubeadm's other documents changed the settings:\n%s", cmp.Diff(part, whole))
	}
}

func TestKubeProxysFeatureGatesAreKnown(t *testing.T) {
	requireProgram(t, "kube-proxy")
	gates := regexp.MustCompile(`\w+=true`).FindAllString(runProgram(t, "kube-proxy", "--help"), -1)
	gates = slices.DeleteFunc(gates, func(gate string) bool { return gate[0] >= 'a' }) // "default=true"
	_, log := writeConfig(t, getBinaryPath(), "--feature-gates=Misspelt=true,"+strings.Join(gates, ","))
	if unknown := regexp.MustCompile(`(?m)^W.*`).FindAllString(log, -1); len(gates) < 100 || len(unknown) != 1 || !strings.Contains(unknown[0], "Misspelt") {
		t.Errorf("of %d gates, these are unknown: %q", len(gates), unknown)
	}
}

func TestBadCommandLinesAreRefused(t *testing.T) {
	for arg, expected := range map[string]string{
		"--no-such-flag":           "--no-such-flag",
		"word":                     `"word"`,
		"--version=x":              "--version",
		"--config=/no/such/file":   "/no/such/file",
		"--proxy-mode=kernelspace": "Windows",
	} {
		if log, err := exec.Command(getBinaryPath(), arg, "--write-config-to=/dev/null").CombinedOutput(); err == nil || !strings.Contains(string(log), expected) {
			t.Errorf("%s: %v: %s", arg, err, log)
		}
	}
}
