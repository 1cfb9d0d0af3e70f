"""Read what plotly has drawn."""


def plot_of(scope, chart):
    return scope.locator(f'[data-chart="{chart}"] .js-plotly-plot')


def drawn(scope, chart, expression):
    """The JavaScript `expression`, in which `plot` is the chart's element."""
    return plot_of(scope, chart).evaluate(f"plot => {expression}")


def wait_for_plot(scope, chart, condition):
    plot = plot_of(scope, chart).element_handle()
    scope.page.wait_for_function(f"plot => {condition}", arg=plot, polling=100)
