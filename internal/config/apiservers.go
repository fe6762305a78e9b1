package config

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

const apiServersFlag = "api-servers"

func (l *loader) resolveAPIServers(f *Flags) (servers []string) {
	if len(f.apiServers) > 0 && f.master != "" {
		l.addNamedError("--"+apiServersFlag, errors.New("it excludes --master"))
	}
	for i, text := range f.apiServers {
		server, err := parseAPIServer(strings.TrimSpace(text))
		if err != nil { // the entry is not quoted, since it may hold a password
			l.addNamedError("--"+apiServersFlag, fmt.Errorf("entry %d %w; expected HOST:PORT or https://HOST:PORT", i+1, err))
		} else if !slices.Contains(servers, server) {
			servers = append(servers, server)
		}
	}
	return servers
}

// parseAPIServer returns host:port. The default port is 443.
func parseAPIServer(text string) (string, error) {
	if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	parsed, err := url.Parse(text)
	switch {
	case err != nil || parsed.Hostname() == "":
		return "", errors.New("has no valid host and port")
	case parsed.Scheme != "https":
		return "", fmt.Errorf("has the scheme %q", parsed.Scheme)
	case parsed.User != nil || strings.Trim(parsed.Path, "/") != "" || parsed.RawQuery != "" || parsed.Fragment != "":
		return "", errors.New("has a user, a path or a query")
	}
	if _, err := netip.ParseAddr(parsed.Hostname()); strings.Contains(parsed.Hostname(), ":") && (err != nil || parsed.Host[0] != '[') {
		return "", errors.New("is not an IPv6 address in brackets")
	}
	port := cmp.Or(parsed.Port(), "443")
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 {
		return "", fmt.Errorf("has the port %s, which is out of range", port)
	}
	return net.JoinHostPort(parsed.Hostname(), port), nil
}
