package source

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

const (
	// maxListLength bounds the members of a split, and the port ranges of a Service.
	maxListLength = 16
	// maxAnnotationCount bounds the events and the memory that one object's annotations cause.
	maxAnnotationCount = 16
)

// annotationParser sets its field of the result only if value is valid.
type annotationParser func(result *model.Annotations, value string) error

func parseServiceAnnotations(annotations map[string]string, ports []model.ServicePort) *model.Annotations {
	return parseAnnotations(annotations, "an EndpointSlice", func() map[string]annotationParser {
		return map[string]annotationParser{
			model.FailoverAnnotation: func(result *model.Annotations, value string) error {
				index, err := parseChoice(value, []string{"false", "true"})
				result.Failover = index == 1
				return err
			},
			model.AlgorithmAnnotation: func(result *model.Annotations, value string) error {
				index, err := parseChoice(value, model.AlgorithmNames)
				result.Algorithm = model.Algorithm(index)
				return err
			},
			model.HashKeyAnnotation: func(result *model.Annotations, value string) error {
				index, err := parseChoice(value, model.HashKeyNames)
				result.HashKey = model.HashKey(index)
				return err
			},
			model.SplitAnnotation: func(result *model.Annotations, value string) (err error) {
				result.Split, err = parseSplit(value)
				return err
			},
			model.PortRangesAnnotation: func(result *model.Annotations, value string) (err error) {
				result.PortRanges, err = parsePortRanges(value, ports)
				return err
			},
		}
	})
}

func parseSliceAnnotations(annotations map[string]string) *model.Annotations {
	return parseAnnotations(annotations, "a Service", func() map[string]annotationParser {
		return map[string]annotationParser{model.WeightAnnotation: func(result *model.Annotations, value string) (err error) {
			result.Weight, err = parseNumber("weight", value, 0, model.MaxWeight)
			return err
		}}
	})
}

// parseAnnotations returns nil, and does not call getParsers, for an object without any of Sluice's annotations.
// otherKind names the kind of object that takes the annotations that have no parser.
func parseAnnotations(annotations map[string]string, otherKind string, getParsers func() map[string]annotationParser) *model.Annotations {
	var names []string
	for name := range annotations {
		if strings.HasPrefix(name, model.AnnotationPrefix) {
			names = append(names, name)
		}
	}
	if names == nil {
		return nil
	}
	slices.Sort(names)
	result, parsers := &model.Annotations{}, getParsers()
	for _, name := range names {
		var err error
		switch parse := parsers[name]; {
		case parse != nil:
			err = parse(result, strings.TrimSpace(annotations[name]))
		case slices.Contains(model.AnnotationNames, name):
			err = fmt.Errorf("it belongs on %s", otherKind)
		case len(result.Errors) >= maxAnnotationCount:
			continue
		default:
			err = fmt.Errorf("there is no such annotation; the nearest is %s", FindNearest(name, model.AnnotationNames))
			name = quote(name)
		}
		if err != nil {
			result.Errors = append(result.Errors, model.AnnotationError{Name: name, Message: err.Error()})
		} else {
			result.Present = append(result.Present, name)
		}
	}
	return result
}

// quote makes a user's text short and safe to print.
func quote(text string) string { return fmt.Sprintf("%.80q", text) }

// parseChoice returns the index of value in choices, or 0 and an error.
func parseChoice(value string, choices []string) (int, error) {
	if index := slices.Index(choices, value); index >= 0 {
		return index, nil
	}
	return 0, fmt.Errorf("%s is none of %s; the nearest is %q", quote(value), strings.Join(choices, ", "), FindNearest(value, choices))
}

func parseNumber(what, text string, lowest, highest uint16) (uint16, error) {
	number, err := strconv.ParseUint(strings.TrimSpace(text), 10, 16)
	if err != nil || uint16(number) < lowest || uint16(number) > highest {
		return 0, fmt.Errorf("the %s %s is not a whole number from %d to %d", what, quote(text), lowest, highest)
	}
	return uint16(number), nil
}

// parseList parses NAME=VALUE entries between commas. An entry without "=" has the name "".
func parseList[T any](text string, parseEntry func(name, value string) (T, error)) (map[string]T, error) {
	entries := map[string]T{}
	for entry := range strings.SplitSeq(strings.TrimSuffix(text, ","), ",") {
		name, value, hasName := strings.Cut(entry, "=")
		if !hasName {
			name, value = "", entry
		}
		name = strings.TrimSpace(name)
		if _, isRepeated := entries[name]; isRepeated {
			return nil, fmt.Errorf("it names %s twice", quote(name))
		}
		if len(entries) == maxListLength {
			return nil, fmt.Errorf("its %d entries exceed the limit of %d", strings.Count(text, ",")+1, maxListLength)
		}
		parsed, err := parseEntry(name, strings.TrimSpace(value))
		if err != nil {
			return nil, err
		}
		entries[strings.Clone(name)] = parsed
	}
	return entries, nil
}

// parseSplit returns the members sorted by name.
func parseSplit(text string) (members []model.SplitMember, _ error) {
	weights, err := parseList(text, func(name, value string) (uint16, error) {
		if name == "" {
			return 0, fmt.Errorf(`the entry %s is not SERVICE=WEIGHT, as in "web=95,web-canary=5"`, quote(value))
		}
		if validation.IsDNS1123Label(name) != nil {
			return 0, fmt.Errorf("%s is not the name of a Service in the same namespace", quote(name))
		}
		return parseNumber("weight", value, 0, model.MaxWeight)
	})
	for _, name := range slices.Sorted(maps.Keys(weights)) {
		members = append(members, model.SplitMember{Service: name, Weight: weights[name]})
	}
	return members, err
}

func parsePortRanges(text string, ports []model.ServicePort) (map[string]netutil.PortRange, error) {
	names := make([]string, len(ports))
	for i, port := range ports {
		names[i] = port.Name
	}
	return parseList(text, func(name, value string) (netutil.PortRange, error) {
		firstText, lastText, isRange := strings.Cut(value, "-")
		if !isRange {
			return netutil.PortRange{}, fmt.Errorf(`%s is not FIRST-LAST, as in "rtp=10000-20000"`, quote(value))
		}
		if !slices.Contains(names, name) {
			return netutil.PortRange{}, fmt.Errorf("the Service has no port named %s; the nearest is %s", quote(name), quote(FindNearest(name, names)))
		}
		first, err := parseNumber("first port", firstText, 1, 65535)
		if err != nil {
			return netutil.PortRange{}, err
		}
		last, err := parseNumber("last port", lastText, first, 65535)
		return netutil.PortRange{First: first, Last: last}, err
	})
}
