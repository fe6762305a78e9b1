package cli

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"sluice/internal/admin/api"
	"sluice/internal/admin/query"
	"sluice/internal/cli/terminal"
	"sluice/internal/english"
)

func runGetConnections(q *queryCommand, request api.ConnectionsRequest) error {
	if q.readsManifests() {
		return errors.New("connections requires an agent, and cannot be combined with --manifests")
	}
	if err := query.ValidateConnectionsRequest(request); err != nil {
		return err
	}
	list, err := q.newClient().Connections(q.cmd.Context(), request)
	if err != nil {
		return err
	}
	if list.NamesError != "" {
		defer q.printWarning("Pod and node names are missing: " + list.NamesError)
	}
	return printResponse(q, list, true, func(page *terminal.Page, list *api.ConnectionList) {
		if request.By == "" {
			printConnections(page, list.Connections)
		} else {
			printConnectionGroups(page, list.Groups, request.By)
		}
		summary := english.FormatCount(list.Total, "open connection")
		if list.OmittedRows > 0 {
			summary += fmt.Sprintf("; --limit leaves out %s", english.FormatCount(list.OmittedRows, "row"))
		}
		page.Line(terminal.Faint, summary+".")
	})
}

func printConnections(page *terminal.Page, connections []api.Connection) {
	const none = terminal.None
	t := terminal.Table{WideColumns: []int{1, 4, 8}}
	t.Add(terminal.Bold, "SERVICE", "PORT", "CLIENT", "CLIENT POD", "CLIENT NODE", "FRONTEND", "BACKEND", "BACKEND POD", "BACKEND NODE", "STATE")
	for _, c := range connections {
		frontend, backend := "<direct>", none
		if c.Frontend.IsValid() {
			frontend = c.Frontend.String() + "/" + c.Protocol
		}
		if c.Backend.Address.IsValid() {
			backend = c.Backend.Address.String()
		}
		t.Add(terminal.Plain, c.Service, cmp.Or(c.Port, none), c.Client.Address.String(), cmp.Or(c.Client.FormatPod(), none), cmp.Or(c.Client.Node, none),
			frontend, backend, cmp.Or(c.Backend.Pod, none), cmp.Or(c.Backend.Node, none), c.State)
	}
	page.Table("", &t)
}

func printConnectionGroups(page *terminal.Page, groups []api.ConnectionGroup, by api.GroupBy) {
	hasStates := len(groups) > 0 && groups[0].State != ""
	var t terminal.Table
	addRow := func(style terminal.Style, name, pod, node, state, count string) {
		switch {
		case by == api.ByService:
			t.Add(style, name, count)
		case hasStates:
			t.Add(style, name, pod, node, state, count)
		default:
			t.Add(style, name, pod, node, count)
		}
	}
	addRow(terminal.Bold, strings.ToUpper(string(by)), "POD", "NODE", "STATE", "CONNECTIONS")
	for _, g := range groups {
		addRow(terminal.Plain, g.Name, cmp.Or(g.FormatPod(), terminal.None), cmp.Or(g.Node, terminal.None), g.State, strconv.Itoa(g.Connections))
	}
	page.Table("", &t)
}
