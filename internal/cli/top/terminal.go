package top

import (
	"context"
	"errors"
	"io"
	"os"
	"regexp"
	"strings"
	"sync"
	"time"

	"golang.org/x/term"

	"sluice/internal/async"
)

// Keys, as terminals send them.
const (
	ctrlC, enter, escape, backspace = "\x03", "\r", "\x1b", "\x7f"
	up, down, right, left           = "\x1b[A", "\x1b[B", "\x1b[C", "\x1b[D"
	pageUp, pageDown                = "\x1b[5~", "\x1b[6~"
)

const (
	openScreen  = "\x1b[?1049h\x1b[?25l" // the alternate one, without a cursor
	closeScreen = "\x1b[?25h\x1b[?1049l"
	home        = "\x1b[H"
	clearLine   = "\x1b[2K"
)

// Interact takes over a terminal until the user quits. It outlasts a restart of the agent.
func (w *Watch) Interact(ctx context.Context, selection Selection, in, out *os.File) (err error) {
	v := &view{}
	if selection.Name == "" {
		v.listNamespace = selection.Namespace
	}
	if v.sample, err = w.ReadSample(ctx, selection, 0); err != nil {
		return err
	}
	v.selection = v.sample.selection
	state, err := term.MakeRaw(int(in.Fd()))
	if err != nil {
		return err
	}
	defer func() {
		_, closeErr := out.WriteString(closeScreen)
		err = errors.Join(err, closeErr, term.Restore(int(in.Fd()), state))
	}()
	if _, err := out.WriteString(openScreen); err != nil {
		return err
	}
	return w.runEventLoop(ctx, v, readKeys(in), out)
}

func (w *Watch) runEventLoop(ctx context.Context, v *view, keys <-chan string, out *os.File) error {
	readings, stop := w.startReading(ctx, v.selection)
	defer func() { stop() }()
	for {
		width, height, err := term.GetSize(int(out.Fd()))
		if err != nil || width == 0 { // kubectl exec sends the size a moment late
			width, height = 80, 24
		}
		if _, err := out.WriteString(home + clearLine + strings.Join(v.render(width, height), "\r\n"+clearLine)); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case key, isOpen := <-keys:
			before := v.selection
			if !isOpen || !v.handleKey(key, height) {
				return nil
			}
			if v.selection != before {
				stop()
				readings, stop = w.startReading(ctx, v.selection)
			}
		case r := <-readings:
			v.sample, v.err = r.sample, r.err
		}
	}
}

type reading struct {
	sample *Sample
	err    error
}

// startReading sends a sample at once, and then one for each interval, until stop returns.
func (w *Watch) startReading(ctx context.Context, selection Selection) (_ <-chan reading, stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	readings := make(chan reading)
	var reader sync.WaitGroup
	reader.Go(func() {
		for duration := time.Duration(0); ctx.Err() == nil; duration = w.interval {
			sample, err := w.ReadSample(ctx, selection, duration)
			select {
			case readings <- reading{sample, err}:
			case <-ctx.Done():
			}
			if err != nil {
				_ = async.Sleep(ctx, w.interval) // the loop checks ctx
			}
		}
	})
	return readings, func() { cancel(); reader.Wait() }
}

func readKeys(in io.Reader) <-chan string {
	keys, key := make(chan string), regexp.MustCompile(`(?s)\x1b\[[0-9;]*[@-~]|.`)
	go func() {
		defer close(keys)
		buffer := make([]byte, 256)
		for {
			n, err := in.Read(buffer)
			if err != nil {
				return
			}
			for _, pressed := range key.FindAllString(string(buffer[:n]), -1) {
				keys <- pressed
			}
		}
	}()
	return keys
}
