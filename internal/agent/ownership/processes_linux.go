package ownership

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// initialPIDNamespace is PROC_PID_INIT_INO.
const initialPIDNamespace = "pid:[4026531836]"

var (
	proxyPrograms = []string{"kube-proxy", "sluice"}
	// credentials matches the effective UID and capabilities in /proc/PID/status.
	credentials = regexp.MustCompile(`(?s)\nUid:\s+\d+\s+(\d+).*\nCapEff:\s+([0-9a-f]+)`)
)

// findProxyProcesses finds a proxy whatever its ports, but only where the PID namespace is shared.
func findProxyProcesses() (found Proxies) {
	ownNetwork, ownProgram := readLink("/proc/self/ns/net"), statFile("/proc/self/exe")
	found.SeesHostProcesses = readLink("/proc/self/ns/pid") == initialPIDNamespace
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if _, err := strconv.Atoi(entry.Name()); err != nil {
			continue
		}
		directory := "/proc/" + entry.Name()
		if network := readLink(directory + "/ns/net"); network != ownNetwork {
			found.SeesHostProcesses = found.SeesHostProcesses || network != ""
			continue
		}
		program := filepath.Base(strings.TrimSuffix(readLink(directory+"/exe"), " (deleted)"))
		if slices.Contains(proxyPrograms, program) && !os.SameFile(ownProgram, statFile(directory+"/exe")) &&
			isPrivileged(directory) && !hasSubcommand(directory) && ignoresLock(directory) {
			found.Descriptions = append(found.Descriptions, fmt.Sprintf("%s with PID %s", program, entry.Name()))
		}
	}
	return found
}

// readLink returns "" for a process that has exited, or that this one may not inspect.
func readLink(path string) string {
	target, _ := os.Readlink(path)
	return target
}

func statFile(path string) os.FileInfo {
	info, _ := os.Stat(path)
	return info
}

// isPrivileged checks the UID too, since any user has all capabilities in a user namespace.
func isPrivileged(directory string) bool {
	status, _ := os.ReadFile(directory + "/status")
	match := credentials.FindStringSubmatch(string(status))
	if match == nil {
		return false
	}
	uid, uidErr := strconv.Atoi(match[1])
	capabilities, _ := strconv.ParseUint(match[2], 16, 64)
	return uidErr == nil && isTrustedUID(uid) && capabilities&(1<<unix.CAP_NET_ADMIN) != 0
}

// hasSubcommand is true of such as `sluice top`: it has an argument that is neither a flag nor a flag's value.
func hasSubcommand(directory string) bool {
	commandLine, _ := os.ReadFile(directory + "/cmdline")
	expectsValue := false
	for _, argument := range strings.Split(strings.TrimSuffix(string(commandLine), "\x00"), "\x00")[1:] {
		isFlag := strings.HasPrefix(argument, "-")
		if !isFlag && !expectsValue {
			return true
		}
		expectsValue = isFlag && !strings.Contains(argument, "=")
	}
	return false
}

// ignoresLock is false for another build of Sluice that has opened the Lock.
func ignoresLock(directory string) bool {
	members, err := listSubscribers(memberGroups)
	return err == nil && !hasSocket(directory, members)
}

// hasSocket reports whether a process has a socket with one of the inodes.
func hasSocket(directory string, inodes map[string]bool) bool {
	descriptors, _ := os.ReadDir(directory + "/fd")
	return slices.ContainsFunc(descriptors, func(descriptor os.DirEntry) bool {
		inode, isSocket := strings.CutPrefix(readLink(directory+"/fd/"+descriptor.Name()), "socket:[")
		return isSocket && inodes[strings.TrimSuffix(inode, "]")]
	})
}
