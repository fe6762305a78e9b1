package kubectlplugin

import (
	"context"
	"os"
	"time"

	"golang.org/x/term"
	"k8s.io/client-go/tools/remotecommand"

	"sluice/internal/async"
)

// sizePollInterval is how often the terminal's size is read. Windows has no SIGWINCH.
const sizePollInterval = 250 * time.Millisecond

// sizePoller is a remotecommand.TerminalSizeQueue.
type sizePoller func() *remotecommand.TerminalSize

func (p sizePoller) Next() *remotecommand.TerminalSize { return p() }

// newSizePoller yields each new size of out, and nil once ctx has ended.
func newSizePoller(ctx context.Context, out *os.File) sizePoller {
	var last remotecommand.TerminalSize
	return func() *remotecommand.TerminalSize {
		for ; ctx.Err() == nil; _ = async.Sleep(ctx, sizePollInterval) {
			width, height, err := term.GetSize(int(out.Fd()))
			if size := (remotecommand.TerminalSize{Width: uint16(width), Height: uint16(height)}); err == nil && size != last {
				last = size
				return &size
			}
		}
		return nil
	}
}
