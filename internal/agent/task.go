package agent

import (
	"context"
)

// startTask stops the agent if the task fails.
func (a *agent) startTask(task func() error) {
	a.tasks.Go(func() {
		if err := task(); err != nil {
			a.stop(err)
		}
	})
}

// startAfterFirstSync runs each task on its own goroutine once the main data plane has the plan.
func (a *agent) startAfterFirstSync(ctx context.Context, tasks ...func(context.Context)) {
	for _, task := range tasks {
		a.tasks.Go(func() {
			select {
			case <-ctx.Done():
			case <-a.reconciler.GetFirstSyncs()[0]:
				task(ctx)
			}
		})
	}
}

// restartableTask is one of the agent's tasks that can stop before the agent does. Its methods are for one goroutine at a time.
type restartableTask struct {
	agent *agent
	run   func(context.Context) error

	cancel context.CancelFunc // nil before the first start
	done   chan struct{}
}

func (t *restartableTask) start(ctx context.Context) {
	done := make(chan struct{})
	ctx, t.cancel = context.WithCancel(ctx)
	t.done = done
	t.agent.startTask(func() error {
		defer close(done)
		return t.run(ctx)
	})
}

// stop cancels the latest run and waits for it.
func (t *restartableTask) stop() {
	if t.cancel != nil {
		t.cancel()
		<-t.done
	}
}
