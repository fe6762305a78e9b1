//go:build linux

package apiserver

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os/exec"
	"slices"

	"sluice/internal/linux/testbed"
)

const (
	port       = 6443
	etcdURL    = "http://127.0.0.1:2379"
	adminToken = "admin"

	// ProxyToken is that of system:kube-proxy, whom the server itself binds to system:node-proxier.
	ProxyToken = "proxy"

	// EnableServiceAccounts is a flag for Start. Pods are then admitted only once a controller manager has created their accounts.
	EnableServiceAccounts = "--enable-admission-plugins=ServiceAccount"
)

// ServiceCIDR holds the ClusterIPs.
var ServiceCIDR = testbed.MustPrefixes("10.96.0.0/12", "fd00:96::/108")

// Server is an API server with RBAC on. Its methods act as an administrator.
type Server struct {
	URL        string
	Kubeconfig string           // the path of a proxy's credentials
	CAFile     string           // the path of the certificates that sign the server's
	Process    *testbed.Process // the latest kube-apiserver

	bed    *testbed.Testbed
	flags  []string
	client *http.Client
}

// Installed returns an error if a program that Start needs is missing.
func Installed() error {
	_, etcd := exec.LookPath("etcd")
	_, server := exec.LookPath("kube-apiserver")
	return errors.Join(etcd, server)
}

// Start starts a server with any further flags, and waits until it is ready. It ends with the testbed.
func Start(l *testbed.Testbed, flags ...string) (*Server, error) {
	s := &Server{
		URL:        "https://" + netip.AddrPortFrom(l.Switch.IP[testbed.IPv4], port).String(),
		Kubeconfig: l.Path("kubeconfig"),
		CAFile:     l.Path("certs/apiserver.crt"),
		bed:        l,
		flags:      flags,
		client: &http.Client{Timeout: testbed.DefaultTimeout, Transport: &http.Transport{
			DialContext:         l.Switch.DialContext,
			TLSClientConfig:     &tls.Config{InsecureSkipVerify: true}, // its certificate does not exist yet
			MaxIdleConnsPerHost: 64,
		}},
	}
	if err := s.writeCredentials(); err != nil {
		return nil, err
	}
	etcd := exec.Command("etcd", "--data-dir="+l.Path("etcd"), "--quota-backend-bytes=4294967296",
		"--listen-client-urls="+etcdURL, "--advertise-client-urls="+etcdURL, "--listen-peer-urls=http://127.0.0.1:2380",
		"--heartbeat-interval=20", "--election-timeout=100") // a lone member still waits for an election
	if _, err := l.Switch.Start(etcd); err != nil {
		return nil, err
	}
	return s, s.Restart()
}

func (s *Server) writeCredentials() error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	der, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return err
	}
	return errors.Join(
		s.bed.WriteFile("accounts.key", pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})),
		s.bed.WriteFile("tokens.csv", []byte(adminToken+",admin,admin,system:masters\n"+ProxyToken+",system:kube-proxy,proxy\n")),
		s.bed.WriteFile("kubeconfig", s.kubeconfig(ProxyToken)),
		s.bed.WriteFile("admin.kubeconfig", s.kubeconfig(adminToken)),
	)
}

// AdminKubeconfig is the path of credentials that may do anything, for kubectl and helm.
func (s *Server) AdminKubeconfig() string { return s.bed.Path("admin.kubeconfig") }

func (s *Server) kubeconfig(token string) []byte {
	return fmt.Appendf(nil, `apiVersion: v1
kind: Config
clusters:
- name: lab
  cluster: {server: %q, certificate-authority: %q}
users:
- name: lab
  user: {token: %q}
contexts:
- name: lab
  context: {cluster: lab, user: lab}
current-context: lab
`, s.URL, s.CAFile, token)
}

// Kill ends kube-apiserver at once. Its objects stay in etcd.
func (s *Server) Kill() {
	if s.Process != nil {
		s.Process.Kill()
	}
	s.client.CloseIdleConnections()
}

// Restart starts kube-apiserver anew, and waits until it is ready.
func (s *Server) Restart() (err error) {
	s.Kill()
	key := s.bed.Path("accounts.key")
	flags := s.flags
	if !slices.Contains(flags, EnableServiceAccounts) {
		flags = append(slices.Clip(flags), "--disable-admission-plugins=ServiceAccount")
	}
	s.Process, err = s.bed.Switch.Start(exec.Command("kube-apiserver", append([]string{
		"--etcd-servers=" + etcdURL,
		"--advertise-address=" + s.bed.Switch.IP[testbed.IPv4].String(),
		fmt.Sprint("--secure-port=", port),
		"--cert-dir=" + s.bed.Path("certs"),
		"--token-auth-file=" + s.bed.Path("tokens.csv"),
		"--authorization-mode=RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + key,
		"--service-account-signing-key-file=" + key,
		"--service-cluster-ip-range=" + ServiceCIDR.String(),
		"--allow-privileged",
	}, flags...)...))
	if err != nil {
		return err
	}
	// Under emulation on a busy machine it takes minutes.
	err = testbed.WaitUntilTimeout(5*testbed.DefaultTimeout, func() error {
		return errors.Join(s.Process.Alive(), s.Get("/readyz", nil), s.Get("/api/v1/namespaces/default", nil))
	})
	if err != nil {
		return fmt.Errorf("starting kube-apiserver: %w\n%s", err, s.Process.Log())
	}
	return nil
}
