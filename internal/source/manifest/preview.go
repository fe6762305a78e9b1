package manifest

import (
	"fmt"
	"io"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/source"
)

// StdinPath is the path with which a read-only command reads standard input.
const StdinPath = "-"

// Placeholders are from the benchmarking ranges of RFC 2544 and RFC 5180, and far above the usual NodePort range.
var placeholderBases = [netutil.NumFamilies]netip.Addr{netip.MustParseAddr("198.18.0.0"), netip.MustParseAddr("2001:2::")}

const lastPlaceholderPort = 65535

// PreviewOptions selects the manifests of a read-only command.
type PreviewOptions struct {
	Path, NodeName   string
	DefaultNamespace string // for an object on Stdin without one, as with kubectl apply -n; "default" if empty
	Stdin            io.Reader
}

// Preview is a set of manifests that need not have been through an API server, such as the output of helm template.
type Preview struct {
	Objects model.Update
	Details source.Details
	// Incomplete lists the Services that got a placeholder for a clusterIP or a nodePort.
	Incomplete []model.Name
}

// LoadPreview is Load for the commands that serve no traffic.
func LoadPreview(o PreviewOptions) (preview Preview, err error) {
	options := decodeOptions{
		nodeName: o.NodeName, details: source.Details{},
		placeholders: &placeholders{lastAddrs: placeholderBases, addrs: map[addrID]netip.Addr{}, ports: map[portID]int32{}},
	}
	if o.Path == StdinPath {
		options.defaultNamespace = o.DefaultNamespace
		preview.Objects, err = loadStream("standard input", o.Stdin, options)
	} else {
		preview.Objects, err = loadPath(o.Path, options)
	}
	preview.Details, preview.Incomplete = options.details, slices.Compact(options.placeholders.services)
	return preview, err
}

func loadStream(name string, stream io.Reader, options decodeOptions) (model.Update, error) {
	data, err := io.ReadAll(io.LimitReader(stream, maxFileSize+1))
	switch {
	case err != nil:
		return model.Update{}, fmt.Errorf("%s: %w", name, err)
	case len(data) > maxFileSize:
		return model.Update{}, fmt.Errorf("%s: larger than %d MiB", name, maxFileSize>>20)
	case len(data) == 0:
		return model.Update{}, fmt.Errorf("%s is empty", name)
	}
	l := newLoader(name, options)
	l.walk = &walk{}
	if l.pending[name], _, err = decodeFile(name, data, options, nil); err != nil {
		return model.Update{}, err
	}
	return l.commitFirst()
}

// placeholders assigns the fields that an API server would. Two copies of a Service get the same values.
type placeholders struct {
	lastAddrs [netutil.NumFamilies]netip.Addr
	addrs     map[addrID]netip.Addr
	ports     map[portID]int32
	services  []model.Name
}

type addrID struct {
	service model.Name
	family  netutil.IPFamily
}

type portID struct {
	service model.Name
	index   int
}

func (p *placeholders) fill(service *corev1.Service) {
	name, spec := source.NameOf(service), &service.Spec
	if spec.ClusterIP == "" && len(spec.ClusterIPs) == 0 {
		for _, family := range listRequestedFamilies(spec) {
			spec.ClusterIPs = append(spec.ClusterIPs, p.getAddr(addrID{name, family}).String())
		}
		p.services = append(p.services, name)
	}
	if spec.ClusterIP == "" {
		spec.ClusterIP = spec.ClusterIPs[0]
	}
	for i := range spec.Ports {
		if spec.Ports[i].NodePort == 0 && spec.Type == corev1.ServiceTypeNodePort {
			spec.Ports[i].NodePort = p.getPort(portID{name, i})
			p.services = append(p.services, name)
		}
	}
}

// listRequestedFamilies assumes a cluster whose primary family is IPv4.
func listRequestedFamilies(spec *corev1.ServiceSpec) []netutil.IPFamily {
	families := []netutil.IPFamily{netutil.IPv4, netutil.IPv6}
	if len(spec.IPFamilies) > 0 && spec.IPFamilies[0] == corev1.IPv6Protocol {
		slices.Reverse(families)
	}
	if len(spec.IPFamilies) < 2 && ptr.Deref(spec.IPFamilyPolicy, "") != corev1.IPFamilyPolicyRequireDualStack {
		return families[:1]
	}
	return families
}

func (p *placeholders) getAddr(id addrID) netip.Addr {
	if !p.addrs[id].IsValid() {
		p.lastAddrs[id.family] = p.lastAddrs[id.family].Next()
		p.addrs[id] = p.lastAddrs[id.family]
	}
	return p.addrs[id]
}

func (p *placeholders) getPort(id portID) int32 {
	if p.ports[id] == 0 {
		p.ports[id] = lastPlaceholderPort - int32(len(p.ports))
	}
	return p.ports[id]
}
