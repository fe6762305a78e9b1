//go:build linux

package scenario

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

type step struct {
	minWords int
	run      func(w *testEnv, words []string) error
}

// steps are the keywords of a scenario. README.md describes each.
var steps = map[string]*step{
	"protocols": {1, (*testEnv).setProtocols},

	"service":   {1, wrapEdit((*testEnv).setService)},
	"endpoints": {1, wrapEdit((*testEnv).setEndpoints)},
	"zone":      {2, wrapEdit((*testEnv).setZone)},
	"apply":     {1, wrapEdit((*testEnv).applyManifest)},
	"delete":    {1, wrapEdit((*testEnv).deleteObject)},
	"sync":      {0, func(w *testEnv, _ []string) error { return w.sync() }},

	"start":        {0, (*testEnv).startProxies},
	"stop":         {0, (*testEnv).stopProxies},
	"kill":         {0, (*testEnv).killProxies},
	"cleanup":      {0, (*testEnv).runCleanup},
	"inject-drift": {0, (*testEnv).injectDrift},
	"run":          {2, wrapAfterSync((*testEnv).runShell)},
	"logged":       {1, wrapAfterSync((*testEnv).expectLogged)},
	"not-logged":   {1, wrapAfterSync((*testEnv).expectNotLogged)},
	"health":       {3, wrapAfterSync((*testEnv).checkHealthPort)},

	"sluice":  {3, wrapAfterSync((*testEnv).checkCommandOutput)},
	"verdict": {4, wrapAfterSync((*testEnv).checkVerdict)},

	"blackhole":            {1, wrapAfterSync((*testEnv).addBlackhole)},
	"unblackhole":          {1, wrapAfterSync((*testEnv).removeBlackhole)},
	"close":                {1, wrapAfterSync((*testEnv).closeListener)},
	"start-unchecked-load": {3, wrapAfterSync((*testEnv).startUncheckedLoad)},
	"sleep":                {1, wrapAfterSync((*testEnv).sleep)},

	"hold":             {6, wrapAfterSync((*testEnv).holdFlows)},
	"shares":           {5, wrapAfterSync((*testEnv).checkShares)},
	"one-backend":      {3, wrapAfterSync((*testEnv).checkOneBackend)},
	"burst":            {1, wrapAfterSync((*testEnv).sendBursts)},
	"start-connect":    {3, wrapAfterSync((*testEnv).startConnecting)},
	"expect-connected": {0, wrapAfterSync((*testEnv).expectConnected)},
	"start-load":       {3, wrapAfterSync((*testEnv).startLoad)},
	"stop-load":        {0, wrapAfterSync((*testEnv).stopLoad)},
}

// wrapEdit wraps a step that changes the objects. Edits in a row reach the proxies as one change.
func wrapEdit(run func(*testEnv, []string) error) func(*testEnv, []string) error {
	return func(w *testEnv, words []string) error {
		w.synced = false
		return run(w, words)
	}
}

// wrapAfterSync wraps a step that must come after the edits so far have taken effect.
func wrapAfterSync(run func(*testEnv, []string) error) func(*testEnv, []string) error {
	return func(w *testEnv, words []string) error {
		if err := w.sync(); err != nil {
			return err
		}
		return run(w, words)
	}
}

func parseProtocol(word string) (testbed.Protocol, bool) {
	protocol := testbed.Protocol(strings.ToUpper(word))
	return protocol, slices.Contains(protocols, protocol)
}

func (w *testEnv) setProtocols(words []string) error {
	w.protocols = nil
	for _, word := range words {
		protocol, ok := parseProtocol(word)
		if !ok {
			return fmt.Errorf("%q is no protocol", word)
		}
		w.protocols = append(w.protocols, protocol)
	}
	return nil
}

func (w *testEnv) setService(words []string) error {
	return w.objects.setService(words[0], strings.Join(words[1:], " "), w.protocols)
}

func (w *testEnv) setEndpoints(words []string) error {
	var endpoints []endpoint
	for _, word := range words[1:] {
		e, err := w.parseEndpoint(word)
		if err != nil {
			return err
		}
		endpoints = append(endpoints, e)
	}
	w.objects.documents["endpoints/"+words[0]] = newSlices(words[0], endpoints)
	return nil
}

func (w *testEnv) setZone(words []string) error {
	node, err := findByName("node", w.nodes, words[0])
	if err == nil {
		w.objects.setNode(node, words[1])
	}
	return err
}

func (w *testEnv) applyManifest(words []string) error {
	text, err := findByName("file", w.files, words[0])
	w.objects.documents["file/"+words[0]] = []any{text}
	return err
}

func (w *testEnv) deleteObject(words []string) error {
	_, err := findByName("object", w.objects.documents, words[0])
	delete(w.objects.documents, words[0])
	return err
}

func (w *testEnv) getProxyConfig() testbed.Proxy {
	proxy := w.mode.proxy
	proxy.Path = cmp.Or(proxy.Path, sluicebin.Path())
	return proxy
}

func (w *testEnv) startProxies(flags []string) error {
	if err := errors.Join(w.stopProxies(nil), w.publishObjects()); err != nil {
		return err
	}
	w.launchProxies(flags...)
	return w.sync()
}

// launchProxies starts the proxies, and does not wait for them.
func (w *testEnv) launchProxies(flags ...string) {
	for _, node := range w.bed.Nodes {
		w.launchOn(node, flags...)
	}
}

func (w *testEnv) launchOn(node *testbed.Node, flags ...string) *testbed.Process {
	source := "--manifests=" + w.bed.Path(manifestsFile)
	if w.api != nil {
		source = "--kubeconfig=" + w.api.Kubeconfig
	}
	proxy := sandbox.StartProxy(w.t, node, w.getProxyConfig(), append([]string{source, "--cluster-cidr=" + testbed.ClusterCIDR.String()}, flags...)...)
	w.proxies, w.synced = append(w.proxies, proxy), false
	return proxy
}

func (w *testEnv) stopProxies([]string) (err error) {
	for _, proxy := range w.proxies {
		err = errors.Join(err, proxy.Alive(), proxy.Stop())
	}
	w.proxies = nil
	return errors.Join(err, w.waitForLoadProgress())
}

func (w *testEnv) killProxies([]string) (err error) {
	for _, proxy := range w.proxies {
		err = errors.Join(err, proxy.Alive())
		proxy.Kill()
	}
	w.proxies = nil
	return errors.Join(err, w.waitForLoadProgress())
}

func (w *testEnv) runCleanup([]string) error {
	for _, node := range w.bed.Nodes {
		if err := sandbox.StartProxy(w.t, node, w.getProxyConfig(), "--cleanup").Wait(); err != nil {
			return err
		}
		if left, err := node.Run("sh", "-ec", w.mode.residueScript); err != nil {
			return err
		} else if left != "" {
			return fmt.Errorf("left on %s:\n%s", node.Name, left)
		}
	}
	return nil
}

// injectDrift leaves the manifests alone: the proxies must detect the drift.
func (w *testEnv) injectDrift([]string) error {
	for i, proxy := range w.proxies {
		node := w.bed.Nodes[i]
		if _, err := node.Run("sh", "-ec", w.mode.driftScript); err != nil {
			return err
		}
		if err := w.waitForSentinel(node, proxy); err != nil {
			return err
		}
	}
	w.synced = false
	return nil
}

func (w *testEnv) runShell(words []string) error {
	host, err := findByName("host", w.hosts, words[0])
	if err == nil {
		_, err = host.Run("sh", "-ec", w.mode.defineIPTables()+strings.Join(words[1:], " "))
	}
	return err
}

func (w *testEnv) expectLogged(words []string) error {
	text := strings.Join(words, " ")
	return testbed.WaitUntil(func() error {
		for _, proxy := range w.proxies {
			if !strings.Contains(proxy.Log(), text) {
				return fmt.Errorf("%s has not logged it", proxy.Name)
			}
		}
		return nil
	})
}

func (w *testEnv) expectNotLogged(words []string) error {
	for _, proxy := range w.proxies {
		if strings.Contains(proxy.Log(), strings.Join(words, " ")) {
			return fmt.Errorf("%s has logged it", proxy.Name)
		}
	}
	return nil
}

// checkHealthPort checks a line such as `web@node1 => 200 2`.
func (w *testEnv) checkHealthPort(words []string) error {
	service, name, _ := strings.Cut(words[0], "@")
	node, err := findByName("node", w.nodes, name)
	if err != nil {
		return err
	}
	port, expected := uint16(healthPortBase+w.objects.getServiceNumber(service)), strings.Join(words[2:], " ")
	return testbed.WaitUntil(func() error {
		for _, addr := range node.IP {
			if got := w.getHealth(netip.AddrPortFrom(addr, port), service); got != expected {
				return fmt.Errorf("%s: got %s", addr, got)
			}
		}
		return nil
	})
}

func (w *testEnv) getHealth(addr netip.AddrPort, service string) string {
	status, body, err := w.hosts["out1"].Get("http://" + addr.String() + "/any/path")
	if errors.Is(err, syscall.ECONNREFUSED) {
		return refused
	} else if err != nil {
		return err.Error()
	}
	var answer struct {
		Service        struct{ Name string }
		LocalEndpoints int
	}
	if json.Unmarshal([]byte(body), &answer) != nil || answer.Service.Name != service {
		return body
	}
	return fmt.Sprint(status, answer.LocalEndpoints)
}

func (w *testEnv) startLoad(words []string) error {
	t, err := w.parseTraffic(words)
	if err != nil {
		return err
	}
	for _, client := range t.clients {
		w.loadGenerators = append(w.loadGenerators, client.StartLoad(10*time.Millisecond, t.targets...))
	}
	return w.waitForLoadProgress()
}

func (w *testEnv) stopLoad([]string) error {
	var failures []error
	for _, generator := range w.loadGenerators {
		failures = append(failures, generator.Stop().Failures...)
	}
	w.loadGenerators = nil
	return errors.Join(failures...)
}
