package kubectlplugin

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/tools/remotecommand"

	"sluice/internal/cli/terminal"
)

// fleet runs one command on many nodes.
type fleet struct {
	cluster     *cluster
	agents      []agent
	concurrency int
	nodeTimeout time.Duration
	streams     Streams
}

// nodeResult is the outcome of a command on one node, and an item of the JSON output.
type nodeResult struct {
	Node       string          `json:"node"`
	Pod        string          `json:"pod,omitempty"`
	Healthy    bool            `json:"healthy"`
	ExitStatus int             `json:"exitStatus"`
	Error      string          `json:"error,omitempty"`  // why there is no output
	Output     json.RawMessage `json:"output,omitempty"` // text, unless the command was run with -o json

	stderr string
}

// runCommand prints a summary for status and explain, and each node's output for other commands.
func (f *fleet) runCommand(ctx context.Context, command []string) (exitStatus int, err error) {
	bare, format, _ := cutFlag(command, "-o", "--output")
	if !slices.Contains([]string{"", "text", "wide", "json", "yaml"}, format) {
		return 0, fmt.Errorf("--output is %q, but must be text, wide, json or yaml", format)
	}
	isStructured := format == "json" || format == "yaml"
	summarize := map[string]func(*terminal.Page, []nodeResult, bool){"status": printStatusTable, "explain": printVerdicts}[command[0]]
	if !isStructured && summarize == nil {
		return f.forEachNode(ctx, command, f.printNodeOutput)
	}
	var results []nodeResult
	exitStatus, err = f.forEachNode(ctx, append(bare, "--output=json"), func(r nodeResult) {
		if r.Error == "" && !json.Valid(r.Output) {
			r.Healthy, r.Error, r.Output = false, "the command's output is not JSON", nil
		}
		results = append(results, r)
	})
	if err != nil {
		return 0, err
	}
	slices.SortFunc(results, compareResults)
	if !results[0].Healthy {
		exitStatus = exitUnhealthy
	}
	if isStructured {
		return exitStatus, terminal.Encode(f.streams.Out, format, results)
	}
	page := terminal.NewPage(f.streams.Out)
	summarize(page, results, format == "wide")
	_, err = f.streams.Out.Write(page.Bytes())
	return exitStatus, err
}

// compareResults puts the unhealthy nodes first.
func compareResults(a, b nodeResult) int {
	if a.Healthy == b.Healthy {
		return cmp.Compare(a.Node, b.Node)
	}
	if b.Healthy {
		return -1
	}
	return 1
}

// forEachNode calls handle with each result as it arrives, one call at a time.
func (f *fleet) forEachNode(ctx context.Context, command []string, handle func(nodeResult)) (exitStatus int, err error) {
	var mu sync.Mutex
	progress := newProgressLine(f.streams.Err, len(f.agents))
	defer progress.clear()
	var workers errgroup.Group
	workers.SetLimit(f.concurrency)
	for _, a := range f.agents {
		workers.Go(func() error {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			result := f.runOnNode(ctx, a, command)
			mu.Lock()
			defer mu.Unlock()
			if ctx.Err() != nil {
				return ctx.Err()
			}
			if !result.Healthy {
				exitStatus = exitUnhealthy
			}
			progress.clear()
			handle(result)
			progress.advance(result.Healthy)
			return nil
		})
	}
	err = workers.Wait()
	return exitStatus, err
}

func (f *fleet) runOnNode(ctx context.Context, a agent, command []string) nodeResult {
	ctx, cancel := context.WithTimeout(ctx, f.nodeTimeout)
	defer cancel()
	var stdout, stderr bytes.Buffer
	exitStatus, err := f.cluster.exec(ctx, a, command, remotecommand.StreamOptions{Stdout: &stdout, Stderr: &stderr})
	result := nodeResult{Node: a.node, Pod: a.pod, ExitStatus: exitStatus, Healthy: err == nil && exitStatus == 0}
	deadline, _ := ctx.Deadline()
	switch {
	case err != nil && (errors.Is(err, context.DeadlineExceeded) || time.Now().After(deadline)):
		result.ExitStatus, result.Error = exitFailed, fmt.Sprint("no response within ", f.nodeTimeout)
	case err != nil:
		result.ExitStatus, result.Error = exitFailed, err.Error()
	case stdout.Len() == 0 && exitStatus != 0:
		message, _, _ := strings.Cut(strings.TrimPrefix(stderr.String(), "sluice: "), "\n")
		result.Error = cmp.Or(message, fmt.Sprint("exit status ", exitStatus))
	default:
		result.Output, result.stderr = stdout.Bytes(), stderr.String()
	}
	return result
}

func (f *fleet) printNodeOutput(r nodeResult) {
	page := terminal.NewPage(f.streams.Out)
	page.Line(terminal.Bold, "==> "+r.Node+" <==")
	if r.Error != "" {
		page.Line(terminal.Bad, "error: "+r.Error)
	}
	page.WriteString(terminal.Lines(string(r.Output) + r.stderr))
	_, _ = f.streams.Out.Write(page.Bytes()) // a closed pipe ends the process with SIGPIPE
}
