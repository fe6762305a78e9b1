package kubectlplugin

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestArgumentsReachTheCommand(t *testing.T) {
	container := corev1.Container{Name: "kube-proxy", Command: []string{"kube-proxy", "--admin-socket", "/run/s"}}
	a := newAgent(&corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{container}}})
	for args, expected := range map[string]string{
		"--node n1 explain web --probe":        "sluice explain --admin-socket=/run/s web --probe --namespace=shop",
		"-n db get --context=c svc -l a=b":     "sluice get --admin-socket=/run/s svc -n db",
		"top -A --concurrency 3":               "sluice top --admin-socket=/run/s -A",
		"get connections -ndb --limit 3":       "sluice get --admin-socket=/run/s connections -ndb --limit 3",
		"status --node-timeout=1s --output=js": "sluice status --admin-socket=/run/s --output=js",
		"version":                              "sluice version",
	} {
		o, err := parseOptions(strings.Fields(args))
		if err != nil {
			t.Fatalf("%s: %v", args, err)
		}
		if actual := strings.Join(a.buildCommandLine(addContextNamespace(o.command, "shop")), " "); actual != expected {
			t.Errorf("%s: the command is %q, expected %q", args, actual, expected)
		}
	}
	for _, args := range []string{"status --node", "status --node=", "status --concurrency=0", "status --node-timeout=soon"} {
		if _, err := parseOptions(strings.Fields(args)); err == nil {
			t.Errorf("%s: expected an error", args)
		}
	}
}

func TestThePodThatServesIsPreferred(t *testing.T) {
	newPod := func(label, image string, phase corev1.PodPhase) *corev1.Pod {
		return &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{nameLabel: label}},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Image: image}}}, Status: corev1.PodStatus{Phase: phase},
		}
	}
	inOrder := []*corev1.Pod{
		newPod("", "example.com/sluice:v1", corev1.PodRunning), newPod("sluice", "proxy", corev1.PodPending),
		newPod("sluice-dry-run", "sluice", corev1.PodRunning), newPod("", "kube-proxy", corev1.PodRunning),
	}
	for i := range len(inOrder) - 1 {
		if comparePods(inOrder[i], inOrder[i+1]) >= 0 {
			t.Errorf("pod %d does not precede pod %d", i, i+1)
		}
	}
}

func TestProgressLineCountsNodes(t *testing.T) {
	var out strings.Builder
	newProgressLine(&out, 2).advance(true)
	if out.Len() > 0 {
		t.Errorf("without a terminal it printed %q", &out)
	}
	(&progressLine{out: &out, nodeCount: 2}).advance(false)
	if expected := "1 of 2 nodes done, 1 unhealthy"; out.String() != expected {
		t.Errorf("it printed %q, expected %q", &out, expected)
	}
}
