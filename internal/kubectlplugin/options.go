package kubectlplugin

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/clientcmd"
)

const usage = `Run a Sluice command on one node, or on all nodes.

Usage:
  kubectl sluice COMMAND [ARG...] [--node NAME]

Examples:
  kubectl sluice status                      A row for each node, the unhealthy first
  kubectl sluice explain web -n shop         Each node's verdict
  kubectl sluice explain web -n shop --probe --node worker-1
  kubectl sluice get connections web -n shop --by client --node worker-1
  kubectl sluice top --node worker-1
  kubectl sluice explain --help

The commands are those of sluice: status, get, explain, verify, top, ready and version.
With --node, the exit status is the command's. Otherwise it is 1 if any node is unhealthy
or does not answer. It is 2 if the plugin itself fails.

Flags, which may appear anywhere. All others are passed to the command:
`

// options is the parsed command line.
type options struct {
	node, nodeSelector            string
	agentNamespace, agentSelector string
	concurrency                   int
	nodeTimeout                   time.Duration
	loadingRules                  *clientcmd.ClientConfigLoadingRules
	overrides                     clientcmd.ConfigOverrides

	flags   *pflag.FlagSet
	command []string // the arguments of sluice
}

func parseOptions(args []string) (*options, error) {
	o := &options{flags: pflag.NewFlagSet("kubectl sluice", pflag.ContinueOnError), loadingRules: clientcmd.NewDefaultClientConfigLoadingRules()}
	o.flags.SortFlags = false
	o.flags.StringVar(&o.node, "node", "", "Run the command on this node only, with the terminal attached.")
	o.flags.StringVarP(&o.nodeSelector, "selector", "l", "", "A label selector for the nodes.")
	o.flags.IntVar(&o.concurrency, "concurrency", 32, "How many nodes are queried at a time.")
	o.flags.DurationVar(&o.nodeTimeout, "node-timeout", 15*time.Second, "The timeout for each node, without --node.")
	o.flags.StringVar(&o.agentNamespace, "agent-namespace", "", "The namespace of the agents' pods. The default is any.")
	o.flags.StringVar(&o.agentSelector, "agent-selector", "", "A label selector for the agents' pods. The default finds the chart's and kube-proxy's.")
	o.flags.StringVar(&o.loadingRules.ExplicitPath, "kubeconfig", "", "The kubeconfig file.")
	o.flags.StringVar(&o.overrides.CurrentContext, "context", "", "The kubeconfig context.")
	o.flags.StringVar(&o.overrides.AuthInfo.Impersonate, "as", "", "The user to impersonate.")

	var own []string
	own, o.command = o.splitArgs(args)
	if err := o.flags.Parse(own); err != nil {
		return nil, err
	}
	switch {
	case o.concurrency < 1:
		return nil, fmt.Errorf("--concurrency is %d, but must be at least 1", o.concurrency)
	case o.nodeTimeout <= 0:
		return nil, fmt.Errorf("--node-timeout is %s, but must be positive", o.nodeTimeout)
	case o.flags.Changed("node") && o.node == "":
		return nil, errors.New("--node is empty")
	}
	return o, nil
}

// splitArgs separates the plugin's flags, which all take a value, from the arguments of sluice.
func (o *options) splitArgs(args []string) (own, command []string) {
	for i := 0; i < len(args); i++ {
		name, _, hasValue := strings.Cut(args[i], "=")
		switch {
		case name != "-l" && (!strings.HasPrefix(name, "--") || o.flags.Lookup(name[2:]) == nil):
			command = append(command, args[i])
		case hasValue || i+1 == len(args):
			own = append(own, args[i])
		default:
			own = append(own, args[i], args[i+1])
			i++
		}
	}
	// kubectl users also write "-n shop explain web".
	if len(command) > 2 && (command[0] == "-n" || command[0] == "--namespace") {
		command = slices.Concat(command[2:], command[:2])
	}
	return own, command
}

func (o *options) isHelpRequested() bool {
	return len(o.command) == 0 || len(o.command) == 1 && slices.Contains([]string{"-h", "--help", "help"}, o.command[0])
}

// validateCommand refuses what would start a second proxy, or change every node at once.
func (o *options) validateCommand() error {
	switch name := o.command[0]; {
	case strings.HasPrefix(name, "-") || name == "":
		return fmt.Errorf("expected a command before %q; see kubectl sluice --help", name)
	case o.node == "" && (name == "uninstall" || name == "demo"):
		return fmt.Errorf("%s changes the node, so it requires --node", name)
	}
	return nil
}

// cutFlag removes a flag with a value from args, in any of its spellings, and returns its last value.
func cutFlag(args []string, short, long string) (rest []string, value string, found bool) {
	for i := 0; i < len(args); i++ {
		switch arg := args[i]; {
		case (arg == short || arg == long) && i+1 < len(args):
			i++
			value, found = args[i], true
		case strings.HasPrefix(arg, long+"="):
			value, found = arg[len(long)+1:], true
		case short != "" && arg != short && strings.HasPrefix(arg, short):
			value, found = strings.TrimPrefix(arg[len(short):], "="), true
		default:
			rest = append(rest, arg)
		}
	}
	return rest, value, found
}

// addContextNamespace applies the namespace of the kubeconfig context, as kubectl does, unless command selects one.
func addContextNamespace(command []string, namespace string) []string {
	_, _, hasNamespace := cutFlag(command, "-n", "--namespace")
	if namespace == "" || hasNamespace || slices.Contains(command, "-A") || slices.Contains(command, "--all-namespaces") ||
		!slices.Contains([]string{"get", "explain", "top"}, command[0]) {
		return command
	}
	return append(slices.Clone(command), "--namespace="+namespace)
}
