//go:build unix

package launch

import (
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"
)

var forwarded = []os.Signal{
	syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT,
	syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGTSTP, syscall.SIGCONT, syscall.SIGWINCH,
}

func (s *supervisor) forward(signal syscall.Signal) {
	if signal != syscall.SIGTSTP {
		s.send(signal)
		return
	}
	s.send(syscall.SIGSTOP) // a process with no terminal ignores SIGTSTP
	_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
}

// tree is a rank and all that it starts. It is a session of its own, so that Ctrl-C reaches it only through the
// launcher, and so only once, and yet it can read the terminal.
type tree struct {
	group    int
	lifeline *os.File
}

func startTree(cmd *exec.Cmd) (*tree, error) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	dieWithParent(cmd.SysProcAttr)
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return &tree{group: cmd.Process.Pid, lifeline: guard(cmd.Process.Pid)}, nil
}

// guard leaves a shell that kills a process group if the returned pipe closes with nothing written, as it does when
// the launcher is killed. Where there is no shell, as in an empty container, nothing reads the pipe.
func guard(group int) *os.File {
	read, write, err := os.Pipe()
	if err != nil {
		return nil
	}
	defer read.Close()
	cmd := exec.Command("/bin/sh", "-c", `(read -r done <&3 || kill -s KILL -- "-$1") &`, "guard", strconv.Itoa(group))
	cmd.Env, cmd.Dir, cmd.ExtraFiles = []string{}, "/", []*os.File{read}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	_ = cmd.Run()
	return write
}

func (t *tree) signal(signal syscall.Signal) bool { return syscall.Kill(-t.group, signal) == nil }

// sweep gives what an ended rank left behind some time to end too, and then kills it.
func (t *tree) sweep(grace time.Duration) {
	for deadline := time.Now().Add(grace); t.signal(0); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.signal(syscall.SIGKILL)
			break
		}
	}
}

func (t *tree) release() {
	if t.lifeline != nil {
		_, _ = t.lifeline.WriteString("\n")
		t.lifeline.Close()
	}
}
