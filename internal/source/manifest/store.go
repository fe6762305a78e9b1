package manifest

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"sluice/internal/model"
)

// store holds the objects in service, by file.
type store struct {
	files      map[string][]*object
	defined    map[id]definition
	superseded map[model.Name]int // how many slices stand in for each Endpoints
}

// definition is an object, and the files that agree on it.
type definition struct {
	*object
	paths []string
}

// pendingFiles holds new contents by file. A file that is gone has no objects.
type pendingFiles map[string][]*object

func newStore() *store {
	return &store{files: map[string][]*object{}, defined: map[id]definition{}, superseded: map[model.Name]int{}}
}

// commit takes in and deletes all pending files but those that contradict another file,
// for which it returns errors. The update is nil if nothing changed.
func (s *store) commit(pending pendingFiles) (*model.Update, map[string]error) {
	accepted, refused := maps.Clone(pending), map[string]error{}
	for s.refuseConflicts(accepted, refused) {
		// A refused file keeps its old objects, which may conflict in turn.
		continue
	}
	before := map[id]*object{}
	for path, objects := range accepted {
		for _, o := range slices.Concat(s.files[path], objects) {
			before[o.id] = s.getServed(o.id)
			if o.supersedes != "" {
				endpoints := id{kindEndpoints, o.supersededName()}
				before[endpoints] = s.getServed(endpoints)
			}
		}
	}
	for path := range accepted {
		s.remove(path)
	}
	for path, objects := range accepted {
		s.add(path, objects)
		delete(pending, path)
	}
	update := &model.Update{}
	for _, key := range slices.SortedFunc(maps.Keys(before), func(a, b id) int { return a.name.Compare(b.name) }) {
		diffObject(update, before[key], s.getServed(key))
	}
	if reflect.ValueOf(*update).IsZero() {
		update = nil
	}
	return update, refused
}

// refuseConflicts moves files from accepted to refused, and reports whether it moved any.
func (s *store) refuseConflicts(accepted pendingFiles, refused map[string]error) bool {
	count, paths := len(refused), slices.Sorted(maps.Keys(accepted))
	// What is in service has the first claim, as long as a file still says it.
	claims := map[id]definition{}
	for _, path := range paths {
		for _, o := range accepted[path] {
			current := s.defined[o.id]
			if i := slices.IndexFunc(current.paths, func(p string) bool { _, isPending := accepted[p]; return !isPending }); i >= 0 {
				claims[o.id] = definition{current.object, current.paths[i:]}
			} else if o.equal(current.object) {
				claims[o.id] = definition{o, []string{path}}
			}
		}
	}
	for _, path := range paths {
		for _, o := range accepted[path] {
			if claim, ok := claims[o.id]; !ok {
				claims[o.id] = definition{o, []string{path}}
			} else if !o.equal(claim.object) {
				refused[path] = fmt.Errorf("%s: %s: metadata.name: defined twice, and differently in %s", path, o.id, claim.paths[0])
				delete(accepted, path)
				break
			}
		}
	}
	return len(refused) > count
}

func (o *object) supersededName() model.Name {
	return model.Name{Namespace: o.name.Namespace, Name: o.supersedes}
}

func (s *store) getServed(key id) *object {
	if key.kind == kindEndpoints && s.superseded[key.name] > 0 {
		return nil
	}
	return s.defined[key].object
}

func (s *store) add(path string, objects []*object) {
	for _, o := range objects {
		s.defined[o.id] = definition{o, append(s.defined[o.id].paths, path)}
		s.countSuperseded(o, 1)
	}
	if len(objects) > 0 {
		s.files[path] = objects
	}
}

func (s *store) remove(path string) {
	for _, o := range s.files[path] {
		d := s.defined[o.id]
		d.paths = slices.DeleteFunc(d.paths, func(p string) bool { return p == path })
		if len(d.paths) > 0 {
			s.defined[o.id] = d
		} else {
			delete(s.defined, o.id)
		}
		s.countSuperseded(o, -1)
	}
	delete(s.files, path)
}

func (s *store) countSuperseded(o *object, by int) {
	if o.supersedes == "" {
		return
	}
	name := o.supersededName()
	s.superseded[name] += by
	if s.superseded[name] == 0 {
		delete(s.superseded, name)
	}
}

// diffObject adds the change of one object to an update. Either version may be nil.
func diffObject(update *model.Update, old, now *object) {
	old, now = cmp.Or(old, &object{}), cmp.Or(now, &object{})
	diffBatch(&update.Services, toList(old.service), toList(now.service), func(s *model.Service) model.Name { return s.Name })
	diffBatch(&update.Slices, old.slices, now.slices, func(s *model.EndpointSlice) model.Name { return s.Name })
	diffBatch(&update.ServiceCIDRs, toList(old.cidr), toList(now.cidr), func(c *model.ServiceCIDR) model.Name { return c.Name })
	diffBatch(&update.NodeAddrs, toList(old.nodeAddrs), toList(now.nodeAddrs), func(n *model.NodeAddrs) model.Name { return n.Name })
	if !reflect.DeepEqual(old.node, now.node) {
		update.Node = cmp.Or(now.node, &model.Node{})
	}
}

func toList[T any](record *T) []*T {
	if record == nil {
		return nil
	}
	return []*T{record}
}

func diffBatch[T any](batch *model.Batch[T], old, now []*T, name func(*T) model.Name) {
	for _, record := range now {
		if !slices.ContainsFunc(old, func(o *T) bool { return o == record || reflect.DeepEqual(o, record) }) {
			batch.Set = append(batch.Set, record)
		}
	}
	for _, record := range old {
		if !slices.ContainsFunc(now, func(n *T) bool { return name(n) == name(record) }) {
			batch.Deleted = append(batch.Deleted, name(record))
		}
	}
}
