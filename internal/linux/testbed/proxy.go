//go:build linux

package testbed

import (
	"fmt"
	"os"
	"os/exec"
	"slices"

	"sigs.k8s.io/yaml"
)

// Proxy configures Sluice or a stock kube-proxy. Either way it is told to
// leave the machine's conntrack limits and its own OOM score alone.
type Proxy struct {
	Path       string
	Mode       string // empty leaves it unset
	Kubeconfig string
	Config     string // fields of a KubeProxyConfiguration, in YAML; if set, they go in a file for --config
	Args       []string
	Env        []string
}

// StartProxy starts a proxy on the node, with any further arguments, such as --cleanup.
func (n *Node) StartProxy(p Proxy, args ...string) (*Process, error) {
	if p.Mode == "ipvs" {
		n.bed.AllowForIPVS()
	}
	settings := p.buildFlags()
	if p.Config != "" {
		name := n.Name + "-config.yaml"
		text, err := p.buildConfigFile()
		if err != nil {
			return nil, fmt.Errorf("the proxy's configuration: %w", err)
		}
		if err := n.bed.WriteFile(name, text); err != nil {
			return nil, err
		}
		settings = []string{"--config=" + n.bed.Path(name)}
	}
	cmd := exec.Command(p.Path, slices.Concat([]string{"--hostname-override=" + n.Name}, settings, p.Args, args)...)
	cmd.Env = append(os.Environ(), p.Env...)
	return n.Start(cmd)
}

func (p Proxy) buildFlags() []string {
	flags := []string{"--conntrack-max-per-core=0", "--oom-score-adj=0"}
	if p.Mode != "" {
		flags = append(flags, "--proxy-mode="+p.Mode)
	}
	if p.Kubeconfig != "" {
		flags = append(flags, "--kubeconfig="+p.Kubeconfig)
	}
	return flags
}

func (p Proxy) buildConfigFile() ([]byte, error) {
	fields := map[string]any{
		"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": p.Mode,
	}
	if err := yaml.Unmarshal([]byte(p.Config), &fields); err != nil {
		return nil, err
	}
	fields["oomScoreAdj"] = 0
	ensureSection(fields, "conntrack")["maxPerCore"] = 0
	if p.Kubeconfig != "" {
		ensureSection(fields, "clientConnection")["kubeconfig"] = p.Kubeconfig
	}
	return yaml.Marshal(fields)
}

func ensureSection(fields map[string]any, name string) map[string]any {
	inner, ok := fields[name].(map[string]any)
	if !ok {
		inner = map[string]any{}
		fields[name] = inner
	}
	return inner
}
