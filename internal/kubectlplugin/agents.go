package kubectlplugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
)

const listTimeout = 30 * time.Second

const nameLabel = "app.kubernetes.io/name"

// defaultSelectors find the pods of the chart and of a dry run, and those of kube-proxy after an image swap.
var defaultSelectors = []string{nameLabel + " in (sluice,sluice-dry-run)", "k8s-app=kube-proxy", "component=kube-proxy"}

var errNoAgentPod = errors.New("the node has no agent pod")

// agent is the container in which a node's commands run.
type agent struct {
	node, namespace, pod, container string
	adminSocket                     string // empty for the default
	err                             error  // why no command can run there
}

func newAgent(pod *corev1.Pod) agent {
	index := slices.IndexFunc(pod.Spec.Containers, func(c corev1.Container) bool { return c.Name == "sluice" || c.Name == "kube-proxy" })
	container := pod.Spec.Containers[max(index, 0)]
	a := agent{node: pod.Spec.NodeName, namespace: pod.Namespace, pod: pod.Name, container: container.Name}
	_, a.adminSocket, _ = cutFlag(slices.Concat(container.Command, container.Args), "", "--admin-socket")
	if pod.Status.Phase != corev1.PodRunning {
		a.err = fmt.Errorf("the agent's pod is %s", pod.Status.Phase)
	}
	for _, status := range pod.Status.ContainerStatuses {
		if waiting := status.State.Waiting; status.Name == container.Name && waiting != nil {
			a.err = fmt.Errorf("the agent's container is in %s", waiting.Reason)
		}
	}
	return a
}

func (a agent) buildCommandLine(command []string) []string {
	line := []string{"sluice", command[0]}
	if a.adminSocket != "" && !slices.Contains([]string{"version", "demo", "help", "completion"}, command[0]) {
		line = append(line, "--admin-socket="+a.adminSocket)
	}
	return append(line, command[1:]...)
}

// listAgents returns one agent for each selected node, sorted by node. The result is not empty.
func (c *cluster) listAgents(ctx context.Context, o *options) ([]agent, error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	selectors := defaultSelectors
	if o.agentSelector != "" {
		selectors = []string{o.agentSelector}
	}
	var pods []*corev1.Pod
	for _, selector := range selectors {
		listed, err := c.listPods(ctx, o, selector)
		if err != nil {
			return nil, fmt.Errorf("listing the agents' pods: %w", err)
		}
		for i := range listed {
			pods = append(pods, &listed[i])
		}
	}
	slices.SortFunc(pods, comparePods)
	byNode := map[string]agent{}
	for _, pod := range pods {
		if _, found := byNode[pod.Spec.NodeName]; !found && pod.Spec.NodeName != "" {
			byNode[pod.Spec.NodeName] = newAgent(pod)
		}
	}
	if len(byNode) == 0 {
		where := "the cluster"
		if o.node != "" {
			where = fmt.Sprintf("node %q", o.node)
		}
		return nil, fmt.Errorf("no pod on %s has the labels %s; see --agent-selector and --agent-namespace", where, strings.Join(selectors, " or "))
	}
	if o.node != "" {
		return []agent{byNode[o.node]}, nil
	}
	return c.matchNodes(ctx, o.nodeSelector, byNode)
}

// comparePods puts first the pod that serves the node. While two of one kind overlap, that is the older one.
func comparePods(a, b *corev1.Pod) int {
	return cmp.Or(cmp.Compare(rankPod(a), rankPod(b)), a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
}

// rankPod prefers a proxy that is known to be Sluice, then a dry run, then a pod that may still run kube-proxy.
func rankPod(pod *corev1.Pod) (rank int) {
	hasSluiceImage := slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool { return strings.Contains(c.Image, "sluice") })
	switch {
	case pod.Labels[nameLabel] == "sluice-dry-run":
		rank = 2
	case pod.Labels[nameLabel] != "sluice" && !hasSluiceImage:
		rank = 4
	}
	if pod.Status.Phase != corev1.PodRunning || pod.DeletionTimestamp != nil {
		rank++
	}
	return rank
}

// listPods falls back to kube-system for a user who may not list pods in all namespaces.
func (c *cluster) listPods(ctx context.Context, o *options, selector string) ([]corev1.Pod, error) {
	listOptions := metav1.ListOptions{LabelSelector: selector}
	if o.node != "" {
		listOptions.FieldSelector = fields.OneTermEqualSelector("spec.nodeName", o.node).String()
	}
	var pods corev1.PodList
	err := c.list(ctx, o.agentNamespace, "pods", listOptions, &pods)
	if apierrors.IsForbidden(err) && o.agentNamespace == "" {
		err = c.list(ctx, metav1.NamespaceSystem, "pods", listOptions, &pods)
	}
	// The labels are anyone's to set, but an agent is on the host network.
	return slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool { return !pod.Spec.HostNetwork }), err
}

// matchNodes also reports the nodes that have no agent, if the user may list nodes. Windows nodes keep kube-proxy.
func (c *cluster) matchNodes(ctx context.Context, selector string, byNode map[string]agent) (agents []agent, err error) {
	var nodes corev1.NodeList
	err = c.list(ctx, "", "nodes", metav1.ListOptions{LabelSelector: selector}, &nodes)
	switch {
	case apierrors.IsForbidden(err) && selector == "":
		agents = slices.Collect(maps.Values(byNode))
	case err != nil:
		return nil, fmt.Errorf("listing the nodes: %w", err)
	}
	for _, node := range nodes.Items {
		if node.Labels[corev1.LabelOSStable] != "windows" {
			agents = append(agents, cmp.Or(byNode[node.Name], agent{node: node.Name, err: errNoAgentPod}))
		}
	}
	if len(agents) == 0 {
		return nil, fmt.Errorf("no node matches the selector %q", selector)
	}
	slices.SortFunc(agents, func(a, b agent) int { return cmp.Compare(a.node, b.node) })
	return agents, nil
}

func (c *cluster) list(ctx context.Context, namespace, resource string, listOptions metav1.ListOptions, into runtime.Object) error {
	return c.core.Get().NamespaceIfScoped(namespace, namespace != "").Resource(resource).VersionedParams(&listOptions, c.parameters).
		UseProtobufAsDefault().Do(ctx).Into(into)
}
