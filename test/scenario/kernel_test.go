//go:build linux

package scenario

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"sluice/internal/linux/testbed"
)

// kernelState is a node's state as the system's own tools print it, whatever the mode.
type kernelState struct {
	// facts are sorted, and leave out what may depend on earlier changes: counts, generations,
	// the order of backends and frontends, and the templates that nftables mode keeps for later.
	facts []string
	size  int // lines and elements, with nothing left out
}

const (
	partMark     = "NEXT-PART"
	listNFTables = `nft list tables | while read -r _ family name; do case $name in sluice*) nft list table $family $name; esac; done`
	listIPTables = `for save in iptables-nft ip6tables-nft iptables-legacy ip6tables-legacy; do echo "=$save"; $save-save 2>/dev/null; done`
	listTheRest  = `ip -o route show table all proto 85; ip -6 -o route show table all proto 85; find /sys/fs/bpf
		if [ -e /proc/net/ip_vs ]; then ipvsadm -Sn; ipset save | cut -d' ' -f1-3; ip -o address show type dummy | cut -d' ' -f2-7; fi`
)

func readKernel(node *testbed.Node, proxy *testbed.Process) (k kernelState, err error) {
	if k.facts, err = bpfFacts(proxy); err != nil {
		return k, err
	}
	k.size = len(k.facts)
	text, err := node.Run("sh", "-ec", strings.Join([]string{listNFTables, listIPTables, listTheRest}, "\necho "+partMark+"\n"))
	if err != nil {
		return k, err
	}
	k.size += strings.Count(text, "\n") + strings.Count(text, ", ")
	parts := strings.Split(removeOldSentinels(normalizeInternalServers(ipvsVersion.ReplaceAllString(text, ""))), partMark)
	k.facts = slices.Concat(k.facts, nftFacts(parts[0]), iptablesFacts(parts[1]), splitLines(parts[2]))
	slices.Sort(k.facts)
	k.facts = slices.Compact(k.facts)
	return k, nil
}

// compareWith returns an error that lists the facts that only one of the two has.
func (k kernelState) compareWith(expected kernelState) error {
	var list []string
	for label, pair := range map[string][2]kernelState{"surplus": {k, expected}, "missing": {expected, k}} {
		for _, fact := range pair[0].facts {
			if _, found := slices.BinarySearch(pair[1].facts, fact); !found {
				list = append(list, label+": "+fact)
			}
		}
	}
	if list == nil {
		return nil
	}
	return fmt.Errorf("the kernel differs:\n%s", strings.Join(list, "\n"))
}

func splitLines(text string) []string { return strings.Split(text, "\n") }

func hashFacts(facts []string) string {
	return fmt.Sprintf("%.6x", sha256.Sum256([]byte(strings.Join(slices.Sorted(slices.Values(facts)), "\n"))))
}

var (
	nftTable         = regexp.MustCompile(`(?ms)^table (\S+ sluice) \{$(.*?)^\}$`) // not that of failover, which remembers departed backends for a day
	nftObject        = regexp.MustCompile(`(?ms)^\t\w+ (\S+) \{$(.*?)^\t\}$`)
	nftElements      = regexp.MustCompile(`(?s)elements = \{(.*)\}`)
	nftGeneration    = regexp.MustCompile(`([a-z]|template-[0-9a-f]+|backends-\d+)\.\d+\b`)
	nftTemplate      = regexp.MustCompile(`template-([0-9a-f]+)`)
	nftTemplateValue = regexp.MustCompile(`^(.*) : 0:([0-9a-f]+)$`)
	nftIdleObject    = regexp.MustCompile(`^affinity-timeout-|backends-\d+$`) // these stay after their last use, as templates do
	nftSlot          = regexp.MustCompile(`^(.*) \. (\d+) : (.*)$`)
)

func nftFacts(text string) (facts []string) {
	for _, table := range nftTable.FindAllStringSubmatch(nftGeneration.ReplaceAllString(text, "$1"), -1) {
		templates, elements := map[string][]string{}, map[string][]string{}
		for _, object := range nftObject.FindAllStringSubmatch(table[2], -1) {
			name, body := object[1], strings.Join(strings.Fields(object[2]), " ")
			if list := nftElements.FindStringSubmatch(body); list != nil && !strings.Contains(body, "dynamic") {
				elements[name] = strings.Split(strings.TrimSpace(list[1]), ", ")
			}
			fact := name + " " + strings.TrimSpace(nftElements.ReplaceAllString(body, ""))
			if template := nftTemplate.FindStringSubmatch(name); template != nil {
				templates[template[1]] = append(templates[template[1]], nftTemplate.ReplaceAllString(fact, "template"))
			} else if !nftIdleObject.MatchString(name) {
				facts = append(facts, table[1]+" "+fact)
			}
		}
		for _, fact := range elementFacts(normalizeGroupIDs(elements), templates) {
			facts = append(facts, table[1]+" "+fact)
		}
	}
	return facts
}

// normalizeGroupIDs replaces each group's ID with its lowest frontend.
func normalizeGroupIDs(sets map[string][]string) map[string][]string {
	names := map[string]string{}
	for _, element := range slices.Sorted(slices.Values(sets["shared-frontends"])) {
		frontend, id, _ := strings.Cut(element, " : ")
		names[id] = cmp.Or(names[id], "group-of-"+frontend)
	}
	for name, elements := range sets {
		for i, element := range elements {
			if frontend, id, _ := strings.Cut(element, " : "); name == "shared-frontends" {
				elements[i] = frontend + " in " + names[id]
			} else if id, rest, _ := strings.Cut(element, " "); strings.HasPrefix(name, "shared-") || name == "group-templates" {
				elements[i] = names[id] + " " + rest
			}
		}
	}
	return sets
}

// elementFacts names each frontend's template by what its chains do, and by the maps that lead to them.
func elementFacts(sets, templates map[string][]string) (facts []string) {
	for name, elements := range sets {
		for _, element := range elements {
			if template := nftTemplate.FindStringSubmatch(element); template != nil {
				templates[template[1]] = append(templates[template[1]], name)
			}
		}
	}
	for name, elements := range sets {
		for _, element := range elements {
			frontend, slot := nftTemplateValue.FindStringSubmatch(element), nftSlot.FindStringSubmatch(element)
			switch {
			case name == "forwarding-templates" || name == "rejecting-templates" || name == "affinity-timeout-chains":
			case frontend != nil && name != "shared-frontends" && name != "range-frontends" && (strings.HasSuffix(name, "frontends") || strings.HasSuffix(name, "-templates")):
				facts = append(facts, fmt.Sprint(name, " ", frontend[1], " template ", hashFacts(templates[frontend[2]])))
			case slot != nil && strings.Contains(name, "backends"):
				facts = append(facts, name+" "+slot[1]+" has slot "+slot[2], name+" "+slot[1]+" leads to "+slot[3])
			default:
				facts = append(facts, name+" "+element)
			}
		}
	}
	return facts
}

var (
	iptablesBackend = regexp.MustCompile(`--name \S+|--to-destination \S+`)
	iptablesOrdered = regexp.MustCompile(`--probability \S+|--name SLUICE-IPT-CHECKSUM-\S+`)                            // these depend on the order of backends
	iptablesTree    = regexp.MustCompile(`^SLUICE-(IPT-(ADDRESSES|NODEPORTS|PORT-RANGES|CLUSTER-IPS|T-)|IPVS-DETOURS)`) // no packet matches two of such a chain's rules
	iptablesShared  = regexp.MustCompile(`SLUICE-IPT-B-\w+`)
)

func iptablesFacts(text string) (facts []string) {
	type chain struct{ table, name string }
	chains, ruleIndices := map[chain][]string{}, map[chain]int{}
	var tool, table string
	for _, line := range splitLines(text) {
		switch words := append(strings.Fields(line), "#"); words[0][0] {
		case '=':
			tool = line
		case '*':
			table = tool + line
		case ':':
			if c := (chain{table, words[0][1:]}); words[1] == "-" {
				chains[c] = append(chains[c], "exists")
			}
		case '-':
			c, rule := chain{table, words[1]}, iptablesOrdered.ReplaceAllString(strings.TrimPrefix(line, "-A "+words[1]), "")
			if !iptablesTree.MatchString(c.name) {
				ruleIndices[c]++
			}
			chains[c] = append(chains[c], fmt.Sprint(ruleIndices[c], iptablesBackend.ReplaceAllString(rule, "…")),
				fmt.Sprint("leads to ", iptablesBackend.FindAllString(rule, -1)))
		}
	}
	for c, rules := range chains {
		for _, rule := range rules {
			// The name of a shared chain depends on the order of its backends.
			facts = append(facts, iptablesShared.ReplaceAllStringFunc(c.table+" "+c.name+" "+rule, func(name string) string {
				return "B-" + hashFacts(chains[chain{c.table, name}])
			}))
		}
	}
	return facts
}

// ipvsVersion matches the rule and the ipset entry that IPVS mode gives a random value at each change.
var ipvsVersion = regexp.MustCompile(`(?m)^(-A SLUICE-IPVS-VERSION|add SLUICE-VERSION) .*\n`)

var ipvsInternalServer = regexp.MustCompile(`(?m)^-A SLUICE-IPVS-DETOURS -d (\S+) -p (\w)\S+ .* --dport (\d+) .* --to-destination (\S+)$`)

// normalizeInternalServers replaces each internal virtual server's allocated port with its original frontend.
// It leaves out those with no backend, which IPVS mode keeps for their counts.
func normalizeInternalServers(text string) string {
	for _, rule := range ipvsInternalServer.FindAllStringSubmatch(text, -1) {
		server, name := "-"+rule[2]+" "+rule[4]+" ", "-"+rule[2]+" detour-of-"+rule[1]+":"+rule[3]+" "
		if strings.Contains(text, "-a "+server) {
			text = strings.NewReplacer(server, name, rule[0]+"\n", strings.TrimSuffix(rule[0], rule[4])+"detour\n").Replace(text)
		} else {
			text = regexp.MustCompile(`(?m)^(`+regexp.QuoteMeta(rule[0])+`|-A `+regexp.QuoteMeta(server)+`.*)\n`).ReplaceAllString(text, "")
		}
	}
	return text
}

var ipvsClosed = regexp.MustCompile(`(?m)^add SLUICE-(?:6-)?CLOSED (\S+),tcp:(\d+)$`)

// removeOldSentinels leaves out the virtual servers that the test's own connections hold for two minutes past their close.
func removeOldSentinels(text string) string {
	for _, closed := range ipvsClosed.FindAllStringSubmatch(text, -1) {
		if addr := netip.MustParseAddr(closed[1]); slices.Contains(sentinelIPs[:], addr) {
			text = regexp.MustCompile(`(?m)^.* \[?`+regexp.QuoteMeta(closed[1])+`(\]?|,tcp):`+closed[2]+`( .*)?\n`).ReplaceAllString(text, "")
		}
	}
	return text
}
