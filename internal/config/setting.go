package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	logsapi "k8s.io/component-base/logs/api/v1"
)

// setting is one field of a document.
type setting struct {
	field string // its path in the file
	flag  string // empty if it has none
	usage string

	target       any // points into the document
	defaultValue any // the default, of the type that target points to
	check        func() error

	modes     []Mode // those in which it has an effect
	overrides bool   // its flag wins over the file
	keepsZero bool   // in a file, zero does not stand for the default
}

func newSetting[T any](target *T, fallback T, field, flag, usage string, checks ...func(T) error) *setting {
	return &setting{
		field: field, flag: flag, usage: usage, target: target, defaultValue: fallback, modes: allModes,
		check: func() (err error) {
			for _, check := range checks {
				err = errors.Join(err, check(*target))
			}
			return err
		},
	}
}

func (s *setting) withModes(modes []Mode) *setting { s.modes = modes; return s }
func (s *setting) overridingFile() *setting        { s.overrides = true; return s }
func (s *setting) keepingZero() *setting           { s.keepsZero = true; return s }

func (s *setting) getValue() reflect.Value { return reflect.ValueOf(s.target).Elem() }
func (s *setting) reset()                  { s.getValue().Set(reflect.ValueOf(s.defaultValue)) }

// isZero reports whether a file left the setting to its default. A pointer to zero is an explicit zero.
func (s *setting) isZero() bool {
	if period, ok := s.target.(*logsapi.TimeOrMetaDuration); ok {
		return period.Duration.Duration == 0
	}
	value := s.getValue()
	return value.IsZero() || (value.Kind() == reflect.Slice || value.Kind() == reflect.Map) && value.Len() == 0
}

// isCustom reports whether the operator chose a value, which generated files that spell out defaults do not.
func (s *setting) isCustom() bool {
	if period, ok := s.target.(*logsapi.TimeOrMetaDuration); ok {
		period.SerializeAsString = true // a file may give nanoseconds
	}
	value, _ := json.Marshal(s.target)
	fallback, _ := json.Marshal(s.defaultValue)
	return !s.isZero() && !bytes.Equal(value, fallback)
}

// describeExpectedType says what a file must hold for the setting.
func (s *setting) describeExpectedType() string {
	switch s.target.(type) {
	case *bool, **bool:
		return "true or false"
	case *int32, **int32, *logsapi.VerbosityLevel:
		return "a whole number in range"
	case *float32:
		return "a number"
	case *metav1.Duration, **metav1.Duration, *logsapi.TimeOrMetaDuration:
		return "a duration, such as 30s"
	case *resource.QuantityValue:
		return "a quantity, such as 4Ki"
	case *[]string:
		return "a list of strings"
	case *map[string]bool:
		return "a mapping of names to true or false"
	case *logsapi.VModuleConfiguration:
		return "a list of filePattern and verbosity"
	}
	return "a string"
}

type settings []*setting

func (all settings) find(match func(*setting) bool) *setting {
	if i := slices.IndexFunc(all, match); i >= 0 {
		return all[i]
	}
	return nil
}

func (all settings) findByTarget(target any) *setting {
	return all.find(func(s *setting) bool { return s.target == target })
}

func checkNonNegativeInt(n int32) error {
	if n < 0 {
		return fmt.Errorf("%d is negative", n)
	}
	return nil
}

func newRangeCheck(low, high int32) func(*int32) error {
	return func(n *int32) error {
		if *n < low || *n > high {
			return fmt.Errorf("%d is not between %d and %d", *n, low, high)
		}
		return nil
	}
}

func checkNonNegativeDuration(d metav1.Duration) error {
	if d.Duration < 0 {
		return fmt.Errorf("%s is negative", d.Duration)
	}
	return nil
}

func checkPositiveDuration(d metav1.Duration) error {
	if d.Duration <= 0 {
		return fmt.Errorf("%s is not greater than 0", d.Duration)
	}
	return nil
}

func newEnumCheck(allowed ...string) func(string) error {
	return func(value string) error {
		if !slices.Contains(allowed, value) {
			return fmt.Errorf("%q is not one of %s", value, strings.Join(allowed, ", "))
		}
		return nil
	}
}

func checkFilePatterns(items logsapi.VModuleConfiguration) error {
	for _, item := range items {
		if _, err := filepath.Match(item.FilePattern, ""); err != nil || item.FilePattern == "" {
			return fmt.Errorf("%q is not a file pattern", item.FilePattern)
		}
	}
	return nil
}

func newPointerCheck[T any](check func(T) error) func(*T) error {
	return func(value *T) error { return check(*value) }
}
