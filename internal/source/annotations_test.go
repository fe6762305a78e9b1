package source

import (
	"reflect"
	"strings"
	"testing"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

var annotatedPorts = []model.ServicePort{{Name: "rtp"}, {Name: "sip"}}

func TestValidAnnotations(t *testing.T) {
	actual := parseServiceAnnotations(map[string]string{
		"sluice/traffic-split": " web = 95 ,\r\n web-canary=5,\n", "sluice/algorithm": "consistent-hash\n", "sluice/hash-key": "flow",
		"sluice/port-ranges": "rtp=1-65535, sip=5060 - 5060", "example.com/other": "x",
	}, annotatedPorts)
	expected := &model.Annotations{
		Present: []string{model.AlgorithmAnnotation, model.HashKeyAnnotation, model.PortRangesAnnotation, model.SplitAnnotation},
		Split:   []model.SplitMember{{Service: "web", Weight: 95}, {Service: "web-canary", Weight: 5}}, Algorithm: model.ConsistentHash, HashKey: model.HashFlow,
		PortRanges: map[string]netutil.PortRange{"rtp": {First: 1, Last: 65535}, "sip": {First: 5060, Last: 5060}},
	}
	if !reflect.DeepEqual(actual, expected) {
		t.Errorf("got %+v, expected %+v", actual, expected)
	}
	if parsed := parseSliceAnnotations(map[string]string{"example.com/other": "x"}); parsed != nil {
		t.Errorf("got %+v for an object without annotations of Sluice's", parsed)
	}
}

func TestInvalidAnnotationsAreNamedAndHaveNoEffect(t *testing.T) {
	for _, c := range []struct{ name, value, expected string }{
		{"algorithm", "least-conn", `the nearest is "least-connections"`},
		{"algorithm", "\x1b[2J" + strings.Repeat("x", 1<<18), `"\x1b[2Jxxx`},
		{"hash-key", "sourceip", `the nearest is "source-ip"`},
		{"failover", "True", `the nearest is "true"`},
		{"traffic-splt", "web=1", "the nearest is sluice/traffic-split"},
		{"weight", "1", "it belongs on an EndpointSlice"},
		{"traffic-split", "", "is not SERVICE=WEIGHT"},
		{"traffic-split", "web=95%", `the weight "95%" is not a whole number from 0 to 1000`},
		{"traffic-split", "web=1,canary=1001", "from 0 to 1000"},
		{"traffic-split", "web=1,web=2", `it names "web" twice`},
		{"traffic-split", "shop/web=1", "in the same namespace"},
		{"traffic-split", "a=1,b=1,c=1,d=1,e=1,f=1,g=1,h=1,i=1,j=1,k=1,l=1,m=1,n=1,o=1,p=1,q=1", "its 17 entries exceed the limit of 16"},
		{"port-ranges", "rpt=1-2", `no port named "rpt"; the nearest is "rtp"`},
		{"port-ranges", "rtp=0-2", "from 1 to 65535"},
		{"port-ranges", "rtp=20-10", `the last port "10" is not a whole number from 20 to 65535`},
		{"port-ranges", "rtp=1-65536", "to 65535"},
		{"port-ranges", "rtp=80", "is not FIRST-LAST"},
	} {
		parsed := parseServiceAnnotations(map[string]string{"sluice/" + c.name: c.value}, annotatedPorts)
		if len(parsed.Errors) != 1 || !strings.Contains(parsed.Errors[0].Name, c.name) || !strings.Contains(parsed.Errors[0].Message, c.expected) || len(parsed.Errors[0].Message) > 256 {
			t.Errorf("%s: %.40q gives %.300q, expected one short error with %q", c.name, c.value, parsed.Errors, c.expected)
		}
		if parsed.Errors = nil; !reflect.DeepEqual(parsed, &model.Annotations{}) {
			t.Errorf("%s: %.40q has the effect %+v", c.name, c.value, parsed)
		}
	}
}
