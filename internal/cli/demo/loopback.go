package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/spf13/pflag"

	"sluice/internal/agent"
	"sluice/internal/config"
	"sluice/internal/linux/testbed"
	"sluice/internal/netutil"
	"sluice/internal/observability/logging"
)

// loopbackEnvironment has everything on 127.0.0.1, the one loopback address that every
// system has, and the agent in this process.
type loopbackEnvironment struct {
	fallbackReason error
	dir            string
	log            *os.File
	stop           context.CancelFunc
	stopped        chan struct{}
	err            error // the agent's, once it has stopped
}

// runOnLoopback is for when there is a reason not to use namespaces. Only userspace mode can do without.
func runOnLoopback(ctx context.Context, mode string, out io.Writer, reason error) (err error) {
	if mode != "" && mode != string(config.Userspace) {
		return fmt.Errorf("cannot show mode %q: %w", mode, reason)
	}
	env := &loopbackEnvironment{fallbackReason: reason}
	if env.dir, err = os.MkdirTemp("", "sluice-demo-"); err != nil {
		return err
	}
	defer os.RemoveAll(env.dir)
	if env.log, err = os.Create(filepath.Join(env.dir, "agent.log")); err != nil {
		return err
	}
	defer env.log.Close()
	err = runDemo(ctx, env, out)
	if env.stop != nil {
		env.stop()
		<-env.stopped
	}
	return err
}

func (env *loopbackEnvironment) buildConfig(exampleFrontends) (environmentConfig, error) {
	var free [2]netip.AddrPort
	for i := range free {
		listener, err := env.listen("", 0)
		if err != nil {
			return environmentConfig{}, err
		}
		defer listener.Close()
		free[i] = getListenerAddr(listener)
	}
	dial := new(net.Dialer).DialContext
	return environmentConfig{
		title:     "Three backends on this machine's loopback address",
		note:      fmt.Sprintf("There are no pods, since %v.", env.fallbackReason),
		summary:   "The sockets close here. Nothing on this machine has changed.",
		dir:       env.dir,
		clusterIP: requestPath{"From this machine", dial, free[0]},
		nodePort:  requestPath{"From this machine", dial, free[1]},
	}, nil
}

func (*loopbackEnvironment) listen(string, uint16) (net.Listener, error) {
	return net.Listen("tcp4", "127.0.0.1:0")
}

func (env *loopbackEnvironment) startAgent(ctx context.Context, manifests string) error {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	settings := config.AddFlags(flags)
	if err := flags.Parse([]string{"--manifests=" + manifests, "--hostname-override=" + nodeName, "--nodeport-addresses=127.0.0.0/8"}); err != nil {
		return err
	}
	cfg, err := settings.Load()
	if err != nil {
		return err
	}
	// Whatever the environment and the user's rights, the machine's own proxy and ports are left alone.
	cfg.Mode, cfg.Userspace.ListenOnly, cfg.LocalhostNodePorts[netutil.IPv4] = config.Userspace, true, true
	cfg.HealthzAddress, cfg.MetricsAddress, cfg.AdminSocket, cfg.Policy.Failover = "", "", "", true
	logging.Setup(cfg.Logging, env.log, env.log)
	ctx, env.stop = context.WithCancel(ctx)
	env.stopped = make(chan struct{})
	go func() {
		defer close(env.stopped)
		env.err = agent.Run(ctx, cfg)
	}()
	return nil
}

func (env *loopbackEnvironment) getAgentMode() (string, error) {
	select {
	case <-env.stopped:
		return "", testbed.Permanent(errors.Join(errors.New("the agent has ended"), env.err))
	default:
		return string(config.Userspace), nil
	}
}

func (env *loopbackEnvironment) readAgentLog() string {
	text, _ := os.ReadFile(env.log.Name()) // it only adds to another error
	return string(text)
}
